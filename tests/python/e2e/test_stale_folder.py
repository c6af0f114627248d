"""An export never leaves a folder that loads as a mix of two models."""

import peft
import pytest
from helpers import stillframe_command as command
from pretrained import llama, lora_config, mixtral, tokenizer

import stillframe


def with_lora(model):
    return peft.get_peft_model(model, lora_config(r=3 if model.config.model_type == "llama" else 2))


def assert_refused(location, folder, name):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert f"holds {name}," in command("export", location, folder, status=1).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_weights_without_a_config_are_refused_beside_an_old_one(location, tmp_path):
    llama().save_pretrained(out := tmp_path / "out")
    stillframe.save({"model": llama().state_dict()}, location, 1)
    assert_refused(location, out, "config.json")
    (out / "config.json").unlink()
    command("export", location, out)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["model", "adapter"])
def test_a_tokenizer_stays_only_beside_the_same_config(adapt, location, tmp_path):
    stillframe.save({"model": adapt(llama())}, location, 1)
    command("export", location, f"{tmp_path}/out/")
    tokenizer().save_pretrained(out := tmp_path / "out")
    command("export", location, out)
    stillframe.save({"model": adapt(mixtral())}, other := tmp_path / "other", 1)
    assert_refused(other, out, "tokenizer_config.json")
    (out / "tokenizer_config.json").unlink()
    assert_refused(other, out, "tokenizer.json")
