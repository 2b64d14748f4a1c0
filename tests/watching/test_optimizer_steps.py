"""``watch`` beside optimizers of every kind."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from internals import session_of
from torch._dynamo.testing import CompileCounter

from lightning_wandb_xla import XlaSafeWandbLogger, rank
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.watch import plugin


def watched_steps(make, step=lambda optimizer, loss: optimizer.step(), log_freq=2, after=lambda model: None):
    model = torch.nn.Linear(4, 1)
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, "all", log_freq, log_graph=False)
        optimizer = make(model)
        for number in range(6):
            model.zero_grad()
            (loss := model(torch.ones(4)).sum()).backward()
            after(model)
            step(optimizer, loss)
            logger.log_metrics({"a": 1}, number)
    run = read_run(".")
    assert [step for step, _ in run.series("parameters/bias")] == [step for step, _ in run.series("gradients/bias")]
    return [step for step, _ in run.series("gradients/bias")]


class Recording(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters())

    def step(self, *args, **kwargs):
        given = [*args, *kwargs.values()]
        CALLS.append([value() if callable(value) else value for value in given] + list(kwargs))


CALLS = []


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda optimizer, loss: optimizer.step(torch.tensor(5)), [5]),
        (lambda optimizer, loss: optimizer.step(lambda: 7, 32), [7, 32]),
        (lambda optimizer, loss: optimizer.step(32, lambda: 7), [32, 7]),
        (lambda optimizer, loss: optimizer.step(1, closure=lambda: 7, bs=32), [1, 7, 32, "closure", "bs"]),
        (lambda optimizer, loss: optimizer.step(None, 32), [None, 32]),
    ],
)
def test_the_arguments_of_step_are_left_alone(here, step, expected):
    CALLS.clear()
    assert watched_steps(Recording, step) == [1, 3, 5] and [expected] * 6 == CALLS


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner, parameters):
        super().__init__(parameters, {})
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


OPTIMIZERS = {
    "subclass": lambda model: (torch.optim.SGD(model.parameters()), Subclass(model.parameters()))[1],
    "wrapper": lambda model: Wrapper(torch.optim.SGD(model.parameters()), model.parameters()),
    "wrapper of its own weights": lambda model: Wrapper(torch.optim.SGD(model.parameters()), [torch.zeros(1)]),
}


def of_copies(model):
    return torch.optim.SGD(copy.deepcopy(model).parameters())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_step_counts_once(here, kind):
    assert watched_steps(OPTIMIZERS[kind]) == [1, 3, 5]


def test_the_optimizer_of_a_model_of_equal_size_is_not_counted(here):
    twin = torch.optim.SGD(torch.nn.Linear(4, 1).parameters())
    assert watched_steps(lambda model: torch.optim.SGD(model.parameters()), after=lambda _: twin.step()) == [1, 3, 5]


def test_a_sibling_threads_step_is_not_counted(here):
    """It falls between a backward pass and its step, as it may among a TPU's threads."""
    twin = torch.optim.SGD(torch.nn.Linear(4, 1).parameters())

    def two_steps_elsewhere(model):
        for _ in range(2):
            pool.submit(twin.step).result()

    with ThreadPoolExecutor(2) as pool:
        assert pool.submit(watched_steps, OPTIMIZERS["subclass"], after=two_steps_elsewhere).result() == [1, 3, 5]


def test_a_sibling_that_leaves_does_not_move_the_histograms_to_an_earlier_step(here):
    model = torch.nn.Linear(4, 1)
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, "parameters", 1, log_graph=False)
        logger.experiment.log({"a": 0}, step=0)
        torch.optim.SGD(model.parameters()).step()
        with mock.patch.object(rank, "thread_rank", return_value=rank.SINGLE_RANK._replace(global_rank=1)):
            session_of(logger).flush()
        logger.experiment.log({"a": 1}, step=1)
    assert [step for step, _ in read_run(here).series("parameters/bias", "_step")] == [1]


def test_a_sibling_that_clears_away_a_dropped_model_does_not_hide_the_next(here):
    dropped, model = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    with XlaSafeWandbLogger() as logger:
        logger.watch(dropped)
        logger.watch(model)
        del dropped
        watches = session_of(logger).watches()

        def let_the_sibling_run():
            patcher.stop()
            watches.restore([])

        patcher = mock.patch.object(plugin, "thread_rank", let_the_sibling_run)
        patcher.start()
        assert [watcher.model for watcher in watches.of_this_rank()] == [model]


def test_a_step_that_raised_does_not_hide_the_next(here):
    def step(optimizer, loss):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        optimizer.step()

    assert watched_steps(lambda model: torch.optim.SGD(model.parameters()), step) == [1, 3, 5]


@pytest.mark.parametrize(
    ("make", "after"),
    [
        (of_copies, id),
        (of_copies, lambda model: model.zero_grad()),
        (lambda model: torch.optim.SGD([torch.zeros(1)]), id),
        (lambda model: torch.optim.SGD([torch.nn.Parameter(torch.zeros(3))]), lambda model: model.zero_grad()),
    ],
    ids=["copies", "gradients moved to the copies", "no optimizer", "a flat partition"],
)
def test_a_watch_that_sees_no_step_says_so(here, make, after):
    with pytest.warns(LoggingWarning, match="watch.. logged nothing for a model"):
        assert watched_steps(make, after=after) == []


def test_copies_that_a_third_thread_steps_are_missed_with_a_warning(here):
    model = torch.nn.Linear(4, 1)
    with pytest.warns(LoggingWarning, match="watch.. logged nothing for a model"), XlaSafeWandbLogger() as logger:
        with ThreadPoolExecutor() as pool:
            pool.submit(logger.watch, model, "all", 1).result()
        model(torch.ones(4)).sum().backward()
        of_copies(model).step()
        model.zero_grad()


def test_an_idle_model_is_not_taken_for_another_threads_of_the_same_size(here):
    idle, other = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    with XlaSafeWandbLogger() as logger:
        with ThreadPoolExecutor() as pool:
            pool.submit(logger.watch, idle, "all", 1).result()
        other(torch.ones(4)).sum().backward()
        torch.optim.SGD(other.parameters(), 0.1).step()
    assert read_run(here).history == []  # and no warning


def test_a_model_that_is_trained_by_hand_is_missed_with_a_warning(here):
    with pytest.warns(LoggingWarning, match="watch.. logged nothing for a model"), XlaSafeWandbLogger() as logger:
        logger.watch(model := torch.nn.Linear(4, 1))
        model(torch.ones(4)).sum().backward()


def test_a_compiled_step_stays_one_graph_and_is_watched(here):
    counter = CompileCounter()
    step = torch.compile(lambda optimizer: optimizer.step(), backend=counter)
    assert watched_steps(lambda model: torch.optim.Adam(model.parameters()), lambda one, loss: step(one)) == [1, 3, 5]
    assert counter.frame_count == 1


def test_an_optimizer_that_holds_some_of_the_parameters_says_which_it_lacks(here):
    with pytest.warns(LoggingWarning, match="gradients of parameters such as 'weight', since no optimizer") as caught:
        assert watched_steps(lambda model: torch.optim.SGD([model.bias])) == [1, 3, 5]
    assert len(caught) == 1


def test_two_optimizers_that_share_a_model_and_a_second_model_that_waits_its_turn_get_no_warning(here):
    model = torch.nn.Linear(4, 1)
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, log_freq=1), logger.watch(idle := torch.nn.Linear(2, 1))
        model(torch.ones(4)).sum().backward()
        for optimizer in [torch.optim.SGD([parameter]) for parameter in model.parameters()]:
            optimizer.step()
    assert {"gradients_norm/weight", "gradients_norm/bias"} <= read_run(here).summary.keys() and idle
