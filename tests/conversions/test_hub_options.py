"""Hub options reach every file: only the tag is sound, only their token is let in, and the usual cache stays empty."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard, constants

import leanvlm
from leanvlm.cli.main import main
from tests.conversions.test_assembly import save_llama, save_tower
from tests.conversions.test_llava_original import edit_config, parts, published, source  # noqa: F401
from tests.qwen_toys import page, save_published
from tests.stand_in_hub import TOKEN, Handler
from tests.toy_families import TOYS
from tests.toys import LlavaToy


@pytest.fixture
def options(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    yield {"revision": "v1", "token": TOKEN, "cache_dir": tmp_path / "cache"}
    assert not [*tmp_path.glob("home/hub/*/snapshots/*/*")]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def contents(folder):
    """Without what tells where the source was."""
    files = [path for path in Path(folder).iterdir() if path.name != "README.md"]
    return {path.name: re.sub(rb'"(is_local|local_files_only)": \w+', b"", path.read_bytes()) for path in files}


def licensed(folder):
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (folder / "LICENSE").write_text("terms")
    return folder


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl", "smallvlm", "megrezo", "retriever"])
def test_converting_a_pinned_source(hub, options, original_megrez, kind):
    made = {"megrezo": lambda _: original_megrez, "retriever": save_published}
    folder = (made.get(kind) or TOYS[kind]().save)(Path("source"))
    out = leanvlm.convert(hub.publish("lab/model", folder), "out", **options)
    assert contents(out) == contents(leanvlm.convert(folder, "local"))
    assert "lab/model/tree/v1" in (out / "README.md").read_text()


def test_the_tower_of_the_original_llava_has_a_revision_of_its_own(hub, options, source):  # noqa: F811
    expected = contents(leanvlm.convert(source, "local"))
    hub.publish("lab/clip", Path(json.loads((source / "config.json").read_text())["mm_vision_tower"]), "v2")
    edit_config(source, mm_vision_tower="lab/clip")
    hub.publish("lab/llava", source)
    assert (
        contents(leanvlm.convert("lab/llava", "given", vision="lab/clip", vision_revision="v2", **options)) == expected
    )
    hub.repositories["lab/clip"] = hub.tags.pop(("lab/clip", "v2"))
    assert contents(leanvlm.convert("lab/llava", "named", **options)) == expected


def test_assembling_pinned_sources(hub, options, monkeypatch):
    save_tower("tower")
    save_llama("llama")
    transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=25).save_pretrained("tower")
    tower, llama = hub.publish("lab/tower", licensed(Path("tower")), "v2"), hub.publish("lab/llama", Path("llama"))
    expected = contents(leanvlm.assemble("tower", "llama", "local"))
    assert contents(leanvlm.assemble(tower, llama, "out", vision_revision="v2", **options)) == expected
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(options["cache_dir"]))
    flags = ["--vision", tower, "--vision-revision", "v2", "--text", llama, "--revision", "v1"]
    assert main(["convert", "--family", "smallvlm", *flags, "by-command"]) == 0
    assert contents("by-command") == expected


@pytest.mark.parametrize("kind", ["megrezo", "retriever"])
def test_a_model_loads_its_own_processor_from_where_it_came(hub, options, converted_megrez, kind):
    folder = converted_megrez if kind == "megrezo" else leanvlm.convert(save_published(Path("source")), "retriever")
    auto = transformers.AutoModelForMultimodalLM if kind == "megrezo" else transformers.AutoModel
    name = hub.publish("lab/model", folder)
    for index, load in enumerate((leanvlm.load, auto.from_pretrained)):
        model = copy.deepcopy(load(name, **options | {"cache_dir": f"cache-{index}"}))
        assert model.own_processor().to_dict() == leanvlm.load_processor(folder).to_dict()
        assert TOKEN not in repr(vars(model))
        assert TOKEN.encode() not in pickle.dumps(model)
        model.save_pretrained(f"saved-{index}")
        model.processor.save_pretrained(f"saved-{index}")


def test_a_subfolder_and_a_forced_download(hub, options):
    folder = LlavaToy().save(Path("root/inner"))
    hub.publish("lab/model", folder)
    hub.tags["lab/model", "v1"] = {f"inner/{name}": data for name, data in hub.tags["lab/model", "v1"].items()}
    expected = contents(leanvlm.convert(folder, "local"))
    assert contents(leanvlm.convert("root", "nested", subfolder="inner")) == expected
    assert contents(leanvlm.convert("lab/model", "out", subfolder="inner", **options)) == expected
    hub.downloads.clear()
    processor = leanvlm.load_processor("lab/model", subfolder="inner", force_download=True, patch_size=2, **options)
    assert (processor.patch_size, "inner/tokenizer.json" in hub.downloads) == (2, True)
    with pytest.raises(TypeError, match="'revison'"):
        leanvlm.convert("lab/model", "slip", revison="v1")


@pytest.mark.parametrize("offline", ["everywhere", "local_files_only"])
def test_offline_a_licence_is_not_lost_without_a_word(hub, options, monkeypatch, recwarn, offline):
    name = hub.publish("lab/model", licensed(LlavaToy().save(Path("source"))))

    def convert_offline(out):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", offline == "everywhere")
            return leanvlm.convert(name, out, local_files_only=offline == "local_files_only", **options)

    leanvlm.load(name, **options)
    leanvlm.load_processor(name, **options)
    with pytest.warns(UserWarning, match=r"may lack the licence of lab/model.*README\.md, LICENSE,"):
        assert not (convert_offline("first") / "LICENSE").exists()
    leanvlm.convert(name, "online", **options)
    out = convert_offline("second")
    assert ((out / "LICENSE").read_text(), ModelCard.load(out / "README.md").data.license) == ("terms", "apache-2.0")
    assert not [one for one in recwarn if "may lack" in str(one.message)]


def test_a_mirror_that_does_not_say_why_a_file_is_not_found(hub, options, monkeypatch, recwarn):
    monkeypatch.setattr(Handler, "not_found", lambda request: request.send({}, 404))
    leanvlm.convert(hub.publish("lab/model", licensed(LlavaToy().save(Path("source")))), "out", **options)
    assert Path("out/LICENSE").exists()
    assert not [one for one in recwarn if "may lack" in str(one.message)]


def run(capfd, *words):
    capfd.readouterr()
    assert main([*map(str, words)]) == 0, capfd.readouterr().err
    return json.loads(capfd.readouterr().out)


def test_the_commands_take_a_revision(hub, capfd):
    name = hub.publish("lab/model", LlavaToy().save(Path("source")))
    page(40, 30).save("a.png")
    Path("q.jsonl").write_text('{"image": "a.png", "question": "w20"}\n')
    hub.repositories[name].clear()
    pinned, short = ["--model", name, "--revision", "v1", "--json"], ["--max-new-tokens", 2]
    answer = run(capfd, "ask", "a.png", "w20", "--model", "source", "--json", *short)["answer"]
    assert run(capfd, "ask", "a.png", "w20", *pinned, *short)["answer"] == answer
    assert run(capfd, "show", "a.png", "w20", *pinned, *short)["answer"] == answer
    assert run(capfd, "mix", "<image:a> w20", "--image", "a=a.png", *pinned, *short)["texts"]
    assert run(capfd, "bench", "--question", "w20", "--rounds", 1, "--new-tokens", 1, *pinned)["revision"] == "v1"
    commit = hub.at(name, "v1")[0]
    assert run(capfd, "eval", "q.jsonl", "--timed", 0, *pinned, *short)["revision"] == commit
    run(capfd, "ask", "--batch", "q.jsonl", "--out", "a.jsonl", *pinned, *short)
    assert json.loads(Path("a.jsonl").read_text())["made_from"]["model"] == commit[:16]
    assert contents(run(capfd, "convert", name, "out", *pinned[2:])["out"]) == contents(leanvlm.convert("source", "b"))
    for model, said in (("source", "is a folder"), (name, "v9 is not a valid git identifier")):
        assert main(["ask", "a.png", "w20", "--model", model, "--revision", "v9"]) == 2
        assert said in capfd.readouterr().err


def test_an_index_remembers_its_models_revision(hub, capfd):
    folder = leanvlm.convert(save_published(Path("source")), "retriever")
    name = hub.publish("lab/model", folder)
    for seed in (1, 2):
        page(64, 96, seed).save(f"{seed}.png")
    run(capfd, "index", "1.png", "--model", name, "--revision", "v1", "--out", "index", "--json")
    assert run(capfd, "index", "2.png", "--out", "index", "--json")["encoded"] == 1
    assert leanvlm.PageIndex.open("index").manifest["revision"] == "v1"
    hits = run(capfd, "search", "index", "a b", "--json")["hits"]
    assert (len(hits), hits) == (2, run(capfd, "search", "index", "a b", "--model", folder, "--json")["hits"])
