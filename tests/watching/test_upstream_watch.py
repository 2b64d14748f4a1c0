"""Each test fails when upstream changes a private name that ``watch`` relies on."""

import inspect

import common
import lightning as L
import pytest
import torch


def test_the_marks_of_sharded_parameters():
    from torch.distributed.fsdp import _common_utils, _flat_param
    from torch.distributed.tensor import DTensor

    assert hasattr(DTensor, "placements") and not hasattr(torch.Tensor, "placements")
    assert _common_utils.FSDP_FLATTENED == "_fsdp_flattened" and "_is_flat_param" in inspect.getsource(_flat_param)


@pytest.mark.xla
def test_xla_fsdp_still_has_what_tells_us_of_its_shards():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    source = inspect.getsource(XlaFullyShardedDataParallel)
    names = ("self.sharded_params", "p_shard._orig_size", "self.sharding_groups", "self.rank")
    assert [name for name in names if f"{name} = " not in source] == []
    parts_of_a_name = (
        "_fsdp_shard.{p_shard._orig_name}",
        "_FSDP_SHARD_SEPARATOR_",
        "_fsdp_wrapped_module",
        "_fpw_module",
    )
    assert [part for part in parts_of_a_name if part not in source] == []


def test_a_change_in_place_raises_a_tensors_version():
    assert torch.ones(1).mul_(2)._version == 1


def test_fabric_still_wraps_a_model_as_we_expect():
    wrapper = L.Fabric(accelerator="cpu", devices=1).setup_module(model := torch.nn.Linear(1, 1))
    assert type(wrapper).__name__ == "_FabricModule" and wrapper.module is wrapper._forward_module is model


def test_the_trainer_still_has_the_step_and_the_dummy_logger_that_we_read(here):
    trainer = common.trainer(False, fast_dev_run=True)
    trainer.fit(model := common.Regression())
    assert model._trainer is trainer and trainer.fit_loop.epoch_loop._batches_that_stepped == 1
    assert type(common.trainer(True, fast_dev_run=True).logger).__name__ == "DummyLogger"
