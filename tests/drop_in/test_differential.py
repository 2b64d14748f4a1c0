"""The stock logger is the oracle. Ours may differ from it only as ``docs/moving.rst`` says."""

import re
from unittest.mock import ANY

import pytest
from differential import ABSENT, Script, compare, differences, random_script
from harness import ROOT, STEP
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

AXIS = {"runs/0/metrics/length": (0, 2)}
BOOM = line_of("either_logger.py", "boom")
MARKED = {"runs/0/tags/length": (0, 1), **{f"runs/0/{kind}/failure.txt": (ABSENT, True) for kind in ("files", "disk")}}
#: The scripts that show each row of the page. A name begins with the row's title.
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
        {**AXIS, "runs/0/project": ("late", "lightning_logs")},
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
        AXIS,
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
    "Forks": Script(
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


@pytest.mark.parametrize("seed", [*cases(range(4)), *cases(range(4, 30), pytest.mark.release)])
def test_a_random_script_sees_no_difference(tmp_path, seed):
    script = random_script(seed)
    assert compare(tmp_path, script) == {}, script.source


@pytest.mark.parametrize("title", cases(LISTED))
def test_a_listed_difference_is_all_that_differs(tmp_path, title):
    assert compare(tmp_path, LISTED[title]) == LISTED[title].differs != {}


def test_the_page_lists_exactly_those_and_gives_each_a_reason():
    page = (ROOT / "docs/moving.rst").read_text().partition("\nWith several processes")[0]
    rows = [re.split(r"\n     - ", row) for row in re.findall(r"   \* - \*\*(.*(?:\n     .*)*)", page)]
    assert [title.rstrip("*") for title, *_ in rows] == list(dict.fromkeys(name.partition(":")[0] for name in LISTED))
    assert all(len(row) == 4 and all(row) for row in rows)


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
