"""The stock logger is the oracle. Ours may differ from it only as ``docs/moving.rst`` says."""

import re
from unittest.mock import ANY

import pytest
from differential import ABSENT, Script, compare, differences, random_script
from harness import ROOT, STEP, xla
from reports import line_of

SAME = {
    "stages and checkpoints": Script(
        """
        logger = Logger("name", "out", project="p", log_model=True, entity=None, config={"a": 1})
        trainer = fit(logger, max_epochs=3, **saving(monitor="val", save_top_k=2, save_last=True))
        trainer.test(ckpt_path="best", verbose=False)
        trainer.log_dir, trainer.checkpoint_callback.best_model_path, logger.experiment.summary["test"]
        """,
    ),
    "sys.exit": Script(
        """
        fit(Logger())
        sys.exit(3)
        """,
        code=3,
    ),
    "the script's own run": Script(
        """
        run = wandb.init(project="mine", name="first", config={"a": 1})
        fit(Logger(project="other", name="ignored"))
        wandb.log({"after": 1})
        run.finish()
        run = wandb.init(name="second")
        logger = Logger(experiment=run)
        attributes(logger)
        fit(logger)
        logger.experiment is run is wandb.run
        """,
    ),
    "wandb.finish between loggers": Script(
        """
        for fold in range(3):
            logger = Logger(name=f"fold{fold}", config={"fold": fold})
            fit(logger)
            wandb.log({"fold": fold})
            wandb.finish()
        wandb.run
        """,
    ),
    "one logger for two runs": Script(
        """
        logger = Logger(name="a")
        fit(logger)
        wandb.finish()
        logger._experiment = None
        logger._wandb_init["name"] = "b"
        attributes(logger)
        fit(logger)
        wandb.finish()
        logger._experiment = wandb.init(name="c")
        fit(logger)
        """,
    ),
    "changed arguments": Script(
        """
        logger = Logger(config={"a": 1}, tags=["t"])
        logger._wandb_init.update(name="chosen", notes="n")
        logger._wandb_init["config"]["b"] = 2
        logger._wandb_init["tags"].append("u")
        logger.experiment.name, logger.experiment.tags, dict(logger.experiment.config)
        fit(logger)
        """,
    ),
    "changed arguments of a lazy logger": Script(
        """
        logger = Logger(group="g")
        logger._wandb_init.update(project="q", dir="elsewhere", id="chosen", group=None)
        attributes(logger)
        fit(logger, **saving())
        """,
        eager=False,
    ),
    "the environment": Script(
        """
        os.mkdir("ambient")
        os.environ.update(WANDB_DIR="ambient", WANDB_PROJECT="p", WANDB_NAME="n", WANDB_TAGS="a,b", WANDB_RUN_ID="own")
        logger = Logger(save_dir=None)
        fit(logger, default_root_dir="root", **saving()).log_dir
        wandb.finish()
        fit(Logger(id="other", name="second"))
        """,
    ),
    "disabled": Script(
        """
        logger = Logger(mode="disabled", id="off", log_model="all", config={"a": 1})
        fit(logger, **saving())
        logger.log_image("image", [np.zeros((4, 4, 3), np.uint8)])
        logger.experiment.summary["a"] = 1
        logger.experiment.disabled, dict(logger.experiment.config), logger.experiment.summary["a"]
        wandb.finish()
        """,
    ),
    "a subclass": Script(
        """
        calls = []
        class Mine(Logger):
            @property
            def experiment(self):
                super().experiment.notes = "mine"
                return super().experiment
            def log_metrics(self, metrics, step=None):
                super().log_metrics({f"my/{key}": value for key, value in metrics.items()}, step)
            def _scan_and_log_checkpoints(self, callback):
                calls.append(len(self._logged_model_time))
                super()._scan_and_log_checkpoints(callback)
        logger = Mine(log_model="all")
        fit(logger, max_epochs=2, **saving())
        calls
        """,
    ),
    "beside another logger, and in Fabric": Script(
        """
        from lightning import Fabric
        from lightning.pytorch.loggers import CSVLogger
        logger = Logger(prefix="p")
        fit([logger, CSVLogger("csv")], **saving())
        fabric = Fabric(accelerator="cpu", loggers=logger)
        fabric.launch()
        fabric.log_dict({"a": torch.tensor(1.5), "b": 2}, step=9)
        """,
    ),
    "bad calls": Script(
        """
        raised(Logger, offline=True, log_model=True)
        logger = Logger(log_model="best")
        fit(logger, **saving())
        raised(logger.log_image, "a", "no list"), raised(logger.log_image, "a", [], caption=["c"])
        raised(logger.log_table, "a", ["one"], [[1, 2]]), raised(logger.experiment.log, [1])
        raised(logger.experiment.config.update, {"lr": 5}), raised(lambda: logger.experiment.summary["none"])
        logger.log_hyperparams(None)
        logger.log_hyperparams({"set": {1}, "array": np.arange(2), "module": torch.nn.ReLU(), "type": Model, "f": list})
        """,
    ),
    "a value that the config refuses": Script(
        """
        logger = Logger(config={"a": 1})
        raised(logger.log_hyperparams, {"by type": {torch.float32: 1}})
        fit(logger)
        raised(wandb.finish)
        logger = Logger(id="off", mode="disabled")
        raised(logger.log_hyperparams, {"by type": {torch.float32: 1}}), raised(wandb.finish)
        """,
    ),
    "a subclass that tries wandb.init again": Script(
        """
        init, outage = wandb.init, [ConnectionError] * 3
        def flaky(**kwargs):
            if outage:
                raise outage.pop()
            return init(**kwargs)
        wandb.init = flaky
        class Patient(Logger):
            @property
            def experiment(self):
                while self._experiment is None:
                    raised(lambda: setattr(self, "_experiment", wandb.run or wandb.init(**self._wandb_init)))
                return self._experiment
        fit(logger := Patient(name="patient"))
        """,
    ),
    "a file from fabric.save": Script(
        """
        from lightning import Fabric
        fabric = Fabric(accelerator="cpu", loggers=Logger())
        fabric.log("a", 1), fabric.save("parts.pt", {"encoder": torch.nn.Linear(2, 2), "step": 3})
        list(torch.load("parts.pt")), list(Fabric(accelerator="cpu").load("parts.pt"))
        """,
    ),
    "online, and resumed": Script(
        """
        logger = Logger(id="again", name="n", tags=["t"], log_model=True)
        fit(logger, **saving())
        logger.log_image("image", [np.zeros((4, 4, 3), np.uint8)])
        wandb.finish()
        logger = Logger(id="again", save_dir="second")
        logger.log_metrics({"more": 1}, 9)
        logger.experiment.resumed, logger.experiment.name, logger.experiment.tags, dict(logger.experiment.config)
        """,
        online=True,
    ),
}

#: Their runs differ as the page says, by ``failure`` or by what ``watch`` adds. All that the script sees is the same.
SAME_TO_THE_SCRIPT = {
    "what watch takes": Script(
        """
        logger, model = Logger(), torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
        logger.watch(torch.nn.ModuleDict({"first": model[0]}), log_freq=2.5, log_graph=False)
        logger.watch([model[1], torch.nn.ParameterList([model[2].weight])], log_freq=np.int64(2), log_graph=False)
        logger.watch(model[3], log_freq=0, log_graph=False)
        optimizer, seen = torch.optim.SGD(model.parameters()), []
        for step in range(3):
            model(torch.ones(4)).sum().backward(), optimizer.step(), logger.log_metrics({}, step)
            seen.append(sorted(key for key in logger.experiment.summary.keys() if key.startswith("gradients/")))
        assert list(map(len, seen)) == [1, 3, 4]
        seen
        """,
    ),
    "a step that per_core has taken": Script(
        """
        class Scored(Model):
            def on_train_epoch_end(self):
                if Logger is not WandbLogger:
                    self.logger._session.tick()  # so that the epoch's per_core rows are in the run
                self.logger.experiment.log({f"score{self.current_epoch}": 1}, step=self.global_step, commit=False)
        run = (logger := Logger() if Logger is WandbLogger else Logger(per_core=True)).experiment
        fit(logger, Scored(), max_epochs=2, limit_val_batches=0), run.log({})
        assert run.summary["score0"] == run.summary["score1"] == 1
        """,
    ),
    "on XLA: loggers that look at the Trainer, and no memory": Script(
        """
        import resource
        from lightning.pytorch.loggers import CSVLogger
        from lightning_wandb_xla.testing import emulate
        emulate("1x1")
        seen = []
        class Counting:
            def log_metrics(self, metrics, step=None):
                seen.append((step, trainer.global_step, type(metrics["tag"]).__name__))
                super().log_metrics(metrics, step)
        class Mine(Counting, Logger): pass
        class Other(Counting, CSVLogger): pass
        for loggers in (Mine(), [Logger(), Other("csv")]):
            trainer = common.trainer(loggers, "tpu1", limit_val_batches=0)
            trainer.fit(Model())
        seen
        class Hungry(Model):
            def training_step(self, batch, index):
                self.large = batch[0].sum().expand(2**22, 2**22) + 1 if index == 2 else None
                return super().training_step(batch)
        resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))  # whatever the machine overcommits
        assert raised(common.trainer(Logger(), "tpu1").fit, Hungry()) == "RuntimeError"
        """,
    ),
}

AXIS = {"runs/0/metrics/length": (0, 2)}
LATE = {**AXIS, "runs/0/resume": (False, True)}
BOOM = line_of("either_logger.py", "boom")
MARKED = {"runs/0/tags/length": (0, 1), **{f"runs/0/{kind}/failure.txt": (ABSENT, True) for kind in ("files", "disk")}}
#: The scripts that show each entry of the page. A name begins with the entry's title.
LISTED = {
    "Start": Script(
        """
        fit(Logger(), fast_dev_run=True)
        wandb.run is None
        """,
        {"runs/length": (0, 1), "wandb.run is None": (True, False)},
    ),
    "Later arguments": Script(
        """
        logger = Logger()
        wandb.init(project="late")
        fit(logger)
        """,
        {**LATE, "runs/0/project": ("late", "lightning_logs")},
    ),
    "Later arguments: a subclass's own init": Script(
        """
        class Mine(Logger):
            @property
            def experiment(self):
                if self._experiment is None:
                    self._experiment = wandb.init(**{**self._wandb_init, "name": "mine"})
                return self._experiment
        fit(Mine())
        """,
        AXIS,
    ),
    "Later arguments: after the first use": Script(
        """
        logger = Logger(name="early")
        logger.log_metrics({"a": 1})
        logger._wandb_init["name"] = "late"
        fit(logger)
        """,
        {"runs/0/name": ("early", "late")},
    ),
    "Later arguments: labels and config": Script(
        """
        logger = Logger(project="p")
        run = wandb.init(project="p", name="late", tags=["t"], notes="n", config={"a": 1})
        fit(logger)
        logger.experiment is run
        """,
        LATE,
    ),
    "Bad arguments": Script(
        """
        raised(Logger, projekt="p")
        raised(Logger, offline=True, mode="online")
        """,
        {
            'raised(Logger, projekt="p")': (None, "TypeError"),
            'raised(Logger, offline=True, mode="online")': (None, "ValueError"),
        },
    ),
    "More is accepted": Script(
        """
        raised(lambda: Logger(id=7, tags=1).experiment)
        """,
        {"runs/length": (0, 1), "raised(lambda: Logger(id=7, tags=1).experiment)": (ANY, None)},
    ),
    "More is accepted: configs": Script(
        """
        from omegaconf import OmegaConf
        Logger().log_hyperparams({"cfg": OmegaConf.create({"a": 1, "b": "${a}"})})
        raised(lambda: pickle.loads(pickle.dumps(wandb.config)))
        """,
        {
            "runs/0/config/cfg": ("{'a': 1, 'b': '${a}'}", {"a": 1, "b": 1}),
            "raised(lambda: pickle.loads(pickle.dumps(wandb.config)))": (ANY, None),
        },
    ),
    "More is accepted: bfloat16": Script(
        """
        logger, image = Logger(id="off", mode="disabled"), torch.ones(3, 4, 4, dtype=torch.bfloat16)
        logger.experiment.id
        raised(logger.log_image, "image", [image])
        """,
        {'raised(logger.log_image, "image", [image])': ("TypeError", None)},
    ),
    "Several loggers": Script(
        """
        first, second = Logger(), Logger()
        first.experiment is second.experiment
        """,
        {"runs/length": (1, 2), "first.experiment is second.experiment": (True, False)},
    ),
    "Several loggers: the current one": Script(
        """
        first, second = (Logger(id=name, reinit="create_new") for name in "ab")
        first.experiment.id, second.experiment.id
        print("script: hello")
        wandb.run and wandb.run.id
        """,
        {"runs/0/console/length": (1, 0), "wandb.run and wandb.run.id": (None, "b")},
    ),
    "Earlier runs": Script(
        """
        run = Logger(id="first", reinit="create_new").experiment
        for later in range(11): Logger(id=f"later{later}", reinit="create_new").log_metrics({"a": 1})
        run.log({"late": 1})
        """,
        {
            "runs/11/history/length": (1, 0),
            **{f"runs/11/summary/{key}": (ANY, ABSENT) for key in ("late", "_step", STEP)},
        },
    ),
    "Sweeps": Script(
        """
        os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="trial")
        Logger(id="a").experiment.id
        Logger(id="b").experiment.id
        """,
        {"runs/length": (1, 2), 'Logger(id="b").experiment.id': ("trial", "b")},
    ),
    "Your own run": Script(
        """
        wandb.init()
        fit(Logger(config={"a": 1}))
        """,
        {"runs/0/config/a": (ABSENT, 1)},
    ),
    "Copies": Script(
        """
        copy.deepcopy(Logger()).name
        """,
        {"runs/length": (1, 0)},
        eager=False,
    ),
    "Offline": Script(
        """
        Logger(offline=True).experiment.offline
        os.environ["WANDB_MODE"]
        """,
        {'os.environ["WANDB_MODE"]': ("dryrun", "offline")},
    ),
    "Forked runs": Script(
        """
        raised(lambda: Logger(fork_from="parent?_step=1").experiment)
        """,
        {"runs/length": (0, 1), 'raised(lambda: Logger(fork_from="parent?_step=1").experiment)': (ANY, None)},
    ),
    "Folders": Script(
        """
        os.environ["HOME"] = os.getcwd()
        Logger(id="a", dir="~/runs").experiment.id
        """,
        {"runs/0/folder": ("<work>/wandb/offline-run-<time>-a", "<work>/runs/wandb/offline-run-<time>-a")},
    ),
    "Folders: remote": Script(
        """
        Logger(id="a", save_dir="memory://bucket").experiment.id
        """,
        {"runs/0/folder": ("<work>/memory:/bucket/wandb/offline-run-<time>-a", "<work>/wandb/offline-run-<time>-a")},
    ),
    "Folders: relative": Script(
        """
        logger = Logger(id="a")
        os.mkdir("later"), os.chdir("later")
        logger.experiment.id
        """,
        {"runs/0/folder": ("<work>/later/wandb/offline-run-<time>-a", "<work>/wandb/offline-run-<time>-a")},
        eager=False,
    ),
    "Credentials": Script(
        """
        os.environ["WANDB_API_KEY"] = "5ec2e7" * 7
        Logger().log_hyperparams({"key": "5ec2e7" * 7})
        """,
        {"runs/0/config/key": ("5ec2e7" * 7, "<hidden>")},
    ),
    "The callback": Script(
        """
        len(fit(Logger()).callbacks)
        """,
        {"len(fit(Logger()).callbacks)": (0, 1)},
    ),
    "Sending": Script(
        """
        import threading
        Logger().log_metrics({"a": 1})
        any(thread.name == "lightning-wandb-xla" for thread in threading.enumerate())
        """,
        {'any(thread.name == "lightning-wandb-xla" for thread in threading.enumerate())': (False, True)},
    ),
    "Bad values": Script(
        """
        logger = Logger()
        raised(logger.log_metrics, {"good": 1, "bad": object()})
        """,
        {
            'raised(logger.log_metrics, {"good": 1, "bad": object()})': ("TypeError", None),
            "runs/0/history/length": (0, 1),
            "runs/0/summary/good": (ABSENT, 1),
            "runs/0/summary/_step": (ABSENT, 0),
            "runs/0/summary/trainer/global_step": (ABSENT, 0),
        },
    ),
    "Watching": Script(
        """
        logger, model = Logger(), Model()
        logger.watch(model, log_freq=2, log_graph=False)
        fit(logger, model, limit_train_batches=2, accumulate_grad_batches=2)
        """,
        {
            f"runs/0/{place}/gradients/linear.{name}": (ANY, ABSENT)
            for place in ("history/0", "summary")
            for name in ("weight", "bias")
        },
    ),
    "A checkpoint's step": Script(
        """
        path = fit(False, max_epochs=2, **saving()).checkpoint_callback.best_model_path
        common.trainer(Logger()).test(Model(), ckpt_path=path, verbose=False)
        """,
        {f"runs/0/{place}/{STEP}": (0, 8) for place in ("history/0", "summary")},
    ),
    "Rows with no step": Script(
        """
        class Pictured(Model):
            def validation_step(self, batch):
                self.log("val", 1.0, on_step=True, on_epoch=False)
            def on_validation_epoch_end(self):
                self.logger.experiment.log({"picture": 1})
        fit(Logger(), Pictured(), limit_train_batches=1)
        """,
        {f"runs/0/{place}/{STEP}": (3, 0) for place in ("history/5", "summary")},
    ),
    "After the end": Script(
        """
        logger = Logger()
        logger.experiment.finish()
        raised(logger.log_metrics, {"a": 1})
        """,
        {'raised(logger.log_metrics, {"a": 1})': ("UsageError", None)},
    ),
    "Failures": Script(
        """
        raised(fit, Logger(), Failing())
        """,
        {
            **MARKED,
            "runs/0/exit_code": (0, 1),
            "runs/0/summary/failure": (ABSENT, f"core 0: KeyError: 'boom' (at {BOOM})"),
        },
    ),
    "Failures: uncaught": Script(
        """
        fit(Logger())
        raise KeyError
        """,
        {**MARKED, "runs/0/summary/failure": (ABSENT, ANY)},
        code=1,
    ),
    "Uploads": Script(
        """
        raised(fit, Logger(log_model=True), Failing(), **saving())
        wandb.finish(0)
        """,
        {**MARKED, "runs/0/artifacts/length": (0, 1)},
    ),
    "Checkpoints": Script(
        """
        saved = torch.load(fit(Logger(), **saving()).checkpoint_callback.best_model_path)
        dict.fromkeys(saved, True)
        """,
        {"dict.fromkeys(saved, True)/lightning_wandb_xla": (ABSENT, True)},
    ),
}
QUICK = {"stages and checkpoints", "sys.exit", "a subclass", "one logger for two runs", "Start", "Failures", 0, 1, 2}


def cases(names, mark=pytest.mark.slow):
    return [pytest.param(name, marks=() if name in QUICK else mark) for name in names]


@pytest.mark.parametrize("name", cases(SAME))
def test_a_script_sees_no_difference(tmp_path, name):
    assert compare(tmp_path, SAME[name]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", [xla(name) if "XLA" in name else name for name in SAME_TO_THE_SCRIPT])
def test_only_the_runs_differ(tmp_path, name):
    assert [place for place in compare(tmp_path, SAME_TO_THE_SCRIPT[name]) if not place.startswith("runs/")] == []


@pytest.mark.parametrize("seed", [*cases(range(4)), *cases(range(4, 30), pytest.mark.release)])
def test_a_random_script_sees_no_difference(tmp_path, seed):
    script = random_script(seed)
    assert compare(tmp_path, script) == {}, script.source


@pytest.mark.parametrize("title", cases(LISTED))
def test_a_listed_difference_is_all_that_differs(tmp_path, title):
    assert compare(tmp_path, LISTED[title]) == LISTED[title].differs != {}


def test_the_page_lists_exactly_those():
    page = (ROOT / "docs/moving.rst").read_text().partition("\nStarting\n")[2]
    titles = re.findall(r"^(\w.*)\n    \S", page, re.MULTILINE)
    on_several_ranks = ["torchmetrics on XLA", "bf16-true on XLA", "Uneven shards"]  # tests/right_numbers shows those
    assert sorted(titles) == sorted({name.partition(":")[0] for name in LISTED}.union(on_several_ranks))


def test_the_harness_sees_a_fault_of_each_kind(tmp_path):
    source = """
        is_ours = Logger is not WandbLogger
        logger = Logger(id="a", tags=["t"] * is_ours)
        logger.log_metrics({"number": 1.5 if is_ours else 1})
        logger.log_hyperparams({"flag": is_ours})
        logger._prefix = "p" * is_ours
        if is_ours:
            run = logger.experiment
            Path(run.dir, "extra").touch()
            run.save(Path(run.dir, "extra"), base_path=run.dir, policy="now")
            run.log_artifact(wandb.Artifact("extra", "data"))
            run.define_metric("extra")
            Path("beside").touch()
            print("script: extra")
        attributes(logger)
        sys.exit(int(is_ours))
    """
    assert compare(tmp_path, Script(source)) == {
        "exit code": (0, 1),
        "runs/0/exit_code": (0, 1),
        "runs/0/tags/length": (0, 1),
        "runs/0/history/0/number": (1, 1.5),
        "runs/0/summary/number": (1, 1.5),
        "runs/0/config/flag": (False, True),
        "runs/0/files/extra": (ABSENT, True),
        "runs/0/artifacts/length": (0, 1),
        "runs/0/metrics/length": (2, 3),
        "runs/0/disk/extra": (ABSENT, True),
        "runs/0/console/length": (0, 1),
        "disk/beside": (ABSENT, True),
        "attributes(logger)/_prefix": ("", "p"),
        "attributes(logger)/_wandb_init/tags/length": (0, 1),
    }


def test_a_script_that_breaks_under_both_loggers_does_not_pass(tmp_path):
    with pytest.raises(AssertionError, match="NameError"):
        compare(tmp_path, Script("misspelt"))


def test_nan_equals_nan_and_the_order_of_rows_counts():
    assert dict(differences({"a": [float("nan"), 1, 2]}, {"a": [float("nan"), 2, 1]})) == {"a/1": (1, 2), "a/2": (2, 1)}
