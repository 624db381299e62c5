"""What replaces a model's workers, and what must never."""

import typing

import msgspec
import pytest

from kvroute_operator.manifests.spec_hash import HASHED, UNHASHED, spec_hash
from kvroute_operator.spec import Spec
from support.routed_models import model

# Fields that were hashed from the start, and so may have a default.
WITH_DEFAULTS = {
    *("model", "engine", "nats.url"),
    *("worker.gpuResource", "worker.drainSeconds", "worker.startupSeconds"),
}


def declared_fields(struct=Spec, prefix=""):
    """Every field by its path, down to the depth at which the lists name it."""
    for each in msgspec.structs.fields(struct):
        path = prefix + each.encode_name
        if any(named.startswith(f"{path}.") for named in HASHED | UNHASHED):
            inner = typing.get_type_hints(struct)[each.name]
            yield from declared_fields((*typing.get_args(inner), inner)[0], f"{path}.")
        else:
            yield path, each


def test_every_field_is_declared_hashed_or_unhashed():
    assert not HASHED & UNHASHED
    assert set(dict(declared_fields())) == HASHED | UNHASHED


@pytest.mark.parametrize("path", sorted(HASHED - WITH_DEFAULTS))
def test_a_hashed_field_that_is_not_set_adds_nothing(path):
    assert dict(declared_fields())[path].default is None


def test_only_hashed_fields_change_the_hash(monkeypatch):
    plain, changed = model(), model(worker={"gpus": 2})
    assert spec_hash(plain, "both") != spec_hash(changed, "both")
    monkeypatch.setattr("kvroute_operator.manifests.spec_hash.HASHED", HASHED - {"worker.gpus"})
    assert spec_hash(plain, "both") == spec_hash(changed, "both")
