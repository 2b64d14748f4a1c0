"""An epoch's values equal a float64 reference over all ranks' data. Without our logger, Lightning's still do not."""

import pytest
import torch
from harness import Job, xla
from random_epochs import shards


def reference(seed, precision, ranks):
    parts = shards(seed, precision, ranks)
    scores, labels = (torch.cat(column).double() for column in zip(*parts, strict=True))
    found = {"mean": scores.mean(), "sum": scores.sum(), "number": 1001}
    if precision == "32-true":
        hits, spread = ((scores > 0.5) * labels).sum(), scores.max() - scores.min()
        found |= {"f1": 2 * hits / ((scores > 0.5).sum() + labels.sum()), "recall": hits / labels.sum()}
        found |= {"mse": (scores - labels).square().mean(), "range": spread, "spread": spread + 2 * len(scores) + ranks}
    return {key: float(torch.as_tensor(value).nan_to_num()) for key, value in found.items()}


def wrong_keys(values, seeds, precision, ranks):
    return {
        key
        for index, seed in enumerate(seeds)
        for key, value in reference(seed, precision, ranks).items()
        if values[f"{key}/dataloader_idx_{index}"] != pytest.approx(value, rel=1e-5)
    }


OBJECTS = {"f1", "recall", "mse", "range", "spread"}
RELEASE = [pytest.mark.xla, pytest.mark.release]
BF16 = {"layout": "2x1"}


@pytest.mark.parametrize(
    ("setup", "where", "precision", "seeds", "upstreams_faults"),
    [
        pytest.param("ddp_fork", {}, "32-true", range(12), {"mean", "number"}, id="ddp"),
        xla("tpu", {"layout": "1x2"}, "32-true", range(2), OBJECTS, id="threads"),
        xla("tpu", BF16, "bf16-true", range(2), {"mean", "sum", "number"}, id="bf16", slow=True),
        pytest.param("tpu", {"layout": "2x1", "hosts": 2}, "32-true", range(2, 6), OBJECTS, id="pod", marks=RELEASE),
    ],
)
def test_each_value_is_that_of_all_the_data(tmp_path, setup, where, precision, seeds, upstreams_faults):
    job = Job(tmp_path, "random_epochs.py", setup, precision, *seeds, **where).wait()
    ranks = 2 * where.get("hosts", 1)
    run, ours = job.run("host0" if "hosts" in where else "."), job.notes("with ours")
    for values in (run.summary, *(note["monitored"] for note in ours)):
        assert wrong_keys(values, seeds, precision, ranks) == set()
    assert len(ours) == ranks and job.warnings == []
    for index, seed in enumerate(seeds):
        own = shards(seed, precision, ranks)[0][0].double().mean().item()
        assert run.summary[f"per_core/mean/dataloader_idx_{index}/0"] == pytest.approx(own, rel=1e-5)
    # Once this fails, upstream has mended a fault, and its correction can go.
    theirs = [wrong_keys(note["monitored"], seeds[:2], precision, ranks) for note in job.notes("with none")]
    assert set().union(*theirs) == upstreams_faults
