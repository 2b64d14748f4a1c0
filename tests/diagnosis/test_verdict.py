import pytest

from lightning_wandb_xla.stalls.verdict import MOST_FRAMES, RankLocation, compiling, report, verdict
from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.frames import Frame

OWN = Frame("/home/me/train.py", 88, "step")
BARRIER = Frame("/lib/site-packages/torch/distributed/distributed_c10d.py", 5, "barrier")
BACKWARD = Frame("/lib/site-packages/torch/autograd/graph.py", 5, "_engine_run_backward")
SYNC = Frame("/lib/site-packages/torch_xla/torch_xla.py", 5, "sync")
OUR_READ = Frame(frames.__file__.replace("util/frames", "xla/api"), 5, "read")
LOADER = Frame("/lib/site-packages/torch/utils/data/dataloader.py", 5, "_next_data")
INDUCTOR = Frame("/lib/site-packages/torch/_inductor/codecache.py", 5, "load")


def at(ranks, step, *inner, line=88, ahead=0, **facts):
    return [RankLocation(one, step, 3 * step + ahead, (*inner, OWN._replace(line=line)), **facts) for one in ranks]


@pytest.mark.parametrize(
    ("cores", "world", "expected"),
    [
        (
            at([3], 41) + at([0, 1, 2, 4, 5, 6, 7], 42, SYNC, line=90),
            8,
            "core 3 is behind: it is at step 41, in train.py:88; the other 7 wait in a collective at step 42, in",
        ),
        (at([0], 5, BACKWARD, ahead=1) + at([1], 5, LOADER), 2, "core 1 is behind: it waits for the data loader at"),
        (
            at([0], 5, BARRIER) + at([1], 5, BACKWARD, line=9, ahead=1),
            2,
            "core 1 may have skipped a collective, or core 0 called an extra one: it waits",
        ),
        (
            at([0], 5, BARRIER) + at([1, 2], 5, BACKWARD, line=9, ahead=1),
            3,
            "core 0 may have called an extra collective",
        ),
        (at([0, 1], 5, BARRIER, line=90) + at([2], 5, BARRIER), 3, "core 2 may have called an extra collective"),
        (at([0, 1], 5, BARRIER) + at([2], 5, BARRIER, line=90), 3, "core 2 may have skipped a collective: it waits"),
        (at([0], 5, BARRIER) + at([1, 2], 6), 3, "core 0 may have called an extra collective: it waits"),
        (at(range(40), 5, LOADER), 40, "cores 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15 and 24 more wait"),
        (at([0, 1], 5, BARRIER) + at([2], 6), 3, "core 2 may have skipped a collective: it is at step 6"),
        (at([0], 5, SYNC) + at([1], 5, SYNC, line=9), 4, "cores 0, 1 wait in a collective at step 5"),
        (at([0], 5, OUR_READ) + at([1, 2], 9, SYNC), 3, "cores 0, 1, 2 wait in a collective at steps 5 to 9"),
        (at([0, 1], 9, SYNC) + at([2], 5, SYNC, line=9), 3, "core 2 may have called an extra collective: it waits"),
        (
            at([0], 5) + at([1], 50) + at([2], 52),
            3,
            "core 0 is behind: it is at step 5, in train.py:88; the other 2 are",
        ),
        (
            at([0], 4, ahead=1, pid_holding_gil=7)
            + at([1], 4, LOADER, line=9, pid_holding_gil=7)
            + at([2, 3], 4, SYNC),
            4,
            "cores 0, 1 are behind: they are at step 4, in train.py:88 and train.py:9; the other 2 wait",
        ),
        (at([0], 5, SYNC), 1, "core 0 waits for its device at step 5, in train.py:88"),
        (at([0, 1], 5, LOADER), 2, "cores 0, 1 wait for the data loader at step 5"),
        (
            at([0, 1], 5, SYNC),
            4,
            "cores 0, 1 wait in a collective at step 5, in train.py:88; the core that holds it up",
        ),
        (at([0], 5, SYNC, is_compiling=True) + at([1], 6, SYNC), 2, "core 0 is compiling, at step 5"),
        (at([0], 5, is_compiling=True), 1, "core 0 is at step 5"),  # it is a sibling thread that compiles
        (at([0], 0, INDUCTOR), 1, "core 0 is compiling, at step 0"),
        ([RankLocation(0, 5, 15, ())], 1, "core 0 is at step 5, in an unknown line"),
    ],
)
def test_the_verdict(cores, world, expected):
    assert (compiling(cores) or verdict(cores, world)).startswith(expected)


def test_inside_a_trainer_the_place_is_the_hook_and_neither_the_line_of_fit_nor_ours():
    def lightning(file, function):
        return Frame(f"/lib/site-packages/lightning/pytorch/{file}", 7, function)

    hook = [lightning("callbacks/model_checkpoint.py", "ModelCheckpoint.on_train_epoch_end")]
    hook += [lightning("trainer/call.py", "_call_callback_hooks")]
    stage = (lightning("trainer/call.py", "_call_and_handle_interrupt"), OWN)
    assert frames.place((OUR_READ, BARRIER, *hook, *stage)).startswith("the hook ModelCheckpoint.on_train_epoch_end (")
    assert frames.place((OUR_READ, BARRIER, *stage)) == "torch/distributed/distributed_c10d.py:5"
    assert frames.place((BARRIER, OWN._replace(line=3), *hook, *stage)) == "train.py:3"
    assert frames.place((OUR_READ,)) == "an unknown line"


def test_a_read_has_no_frame_and_is_known_by_its_line(tmp_path):
    (script := tmp_path / "train.py").write_text("print(loss.item())\n")
    assert verdict([RankLocation(0, 1, 3, (Frame(str(script), 1, "main"),))], 1).startswith(
        "core 0 waits for its device"
    )


def test_the_report_has_the_verdict_first_then_each_stack_once_and_of_bounded_depth():
    cores = at([0, 2], 7, *[SYNC] * 100) + at([1], 6)
    text = report(verdict(cores, 3), "When.", cores)
    assert text.splitlines()[:4] == [verdict(cores, 3), "When.", "", "core 0 at step 7, core 2 at step 7"]
    assert text.count("in sync") == MOST_FRAMES and text.count("line 88, in step") == 1
