"""`eval`, `tune`, `show` and `--pruning`, from the command line."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import leanvlm
from leanvlm import Engine
from leanvlm.conversions.loading import load_processor
from leanvlm.evaluation import drawing, evaluator, scoreboard, tuning
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, read_questions
from leanvlm.evaluation.timing import Candidate, stock_twin
from leanvlm.processors.chat_inputs import chat_inputs
from leanvlm.processors.processing_idefics3 import choosing_tiles
from leanvlm.storage.work_folder import WorkFolder
from tests.toolkit.watching import times_by
from tests.toy_families import only_on
from tests.toys import SAMPLE_IMAGE, Idefics3Toy, SmallVLMToy, tokenizer

PROMPTS = ["w22 w23", "w30 w31 w32"]


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 30, 3), dtype=np.uint8))


def reply(model, checkpoint, image, prompt, **options):
    processor = load_processor(checkpoint)
    if (tower := getattr(model.config, "pruning", {}).get("tower")) and tower.get("in_processor"):
        processor = choosing_tiles(processor, leanvlm.TowerSettings(**tower), model.config.vision_config.image_size)
    outputs = model.generate(**chat_inputs(processor, [([image], prompt)]), max_new_tokens=3, **options)
    return processor.decode(outputs[0, -3:], skip_special_tokens=True).strip()


@pytest.fixture
def questions(toy, checkpoint, tmp_path):
    """Two questions about each of two images. The stock model gets the first of each pair right."""
    lines = []
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
        answers = reply(toy.stock(), checkpoint, picture(seed), PROMPTS[0]), "never said"
        lines += [
            {"image": f"{seed}.png", "question": "?", "prompt": prompt, "answers": [answer], "metric": "relaxed"}
            for prompt, answer in zip(PROMPTS, answers, strict=True)
        ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "q.jsonl"


@pytest.fixture
def command(cli, checkpoint, questions, tmp_path):
    def run(name, *flags):
        common = "--model", checkpoint, "--max-new-tokens", 3, "--dtype", "float32", "--work", tmp_path / "work"
        return cli(name, questions, *common, *flags)

    return run


@pytest.fixture
def calls(monkeypatch):
    """One entry for each image that is encoded for the work folder, and for each request to an engine."""
    seen, encode, complete = [], Engine.encode, Engine.complete

    def counting(engine, inputs, settings, store):
        return encode(engine, inputs, settings, lambda make: store(lambda: seen.append("encode") or make()))

    monkeypatch.setattr(Engine, "encode", counting)
    monkeypatch.setattr(Engine, "complete", lambda *given: seen.append("reply") or complete(*given))
    return seen


@only_on("idefics3")
def test_eval_runs_each_setting_with_and_without_int8(command, checkpoint, calls):
    status, out, _ = command("eval", "--method", "none", "--quantize", "none", "int8", "--timed", 0, "--json")
    model = leanvlm.load(checkpoint, {"method": "none"}, quantize="int8")
    found = [one["replies"] for one in json.loads(out)["replies"]]
    assert (status, [*found[0]], calls.count("encode")) == (0, ["stock", "none", "none int8"], 4)
    assert [one["none int8"] for one in found[::2]] == [
        reply(model, checkpoint, picture(n), PROMPTS[0]) for n in (0, 1)
    ]


@pytest.mark.slow(cases=3)
def test_eval_gives_the_replies_of_plain_calls(command, toy, checkpoint, tmp_path):
    flags = "--method", "visionzip", "none", "--keep", 0.2, "--pruning", '{"method": "auto"}', "--timed", 1, "--json"
    status, out, err = command("eval", *flags, "--plot", tmp_path / "plot.png")
    report = json.loads(out)
    assert (status, "answering" in err) == (0, True)
    results = {result["name"]: result for result in report["results"]}
    assert list(results) == ["stock", "auto", "visionzip 0.2", "none"]
    for name, settings in report["pruning"].items():
        expected = [reply(toy.lean(settings), checkpoint, picture(seed), text) for seed in (0, 1) for text in PROMPTS]
        assert [row["replies"][name] for row in report["replies"]] == expected
        stock = [row["replies"]["stock"] for row in report["replies"]]
        same = [ours == theirs for ours, theirs in zip(expected, stock, strict=True)]
        assert (results[name]["agreement"], results[name]["share"]["value"]) == (sum(same) / 4, sum(same[::2]) / 2)
    assert (results["stock"]["score"], results["none"]["agreement"]) == (0.5, 1)
    ids = chat_inputs(load_processor(checkpoint), [([picture(0)], PROMPTS[0])])["input_ids"]
    assert results["stock"]["cache_bytes"] == (ids.shape[1] + 0.5) * toy.depth * 2 * 16 * 4
    assert results["visionzip 0.2"]["cache_bytes"] < 0.6 * results["stock"]["cache_bytes"]
    assert all(result["seconds"] > 0 for result in results.values())
    assert Image.open(tmp_path / "plot.png").width > 500


@only_on("idefics3", "megrezo", "qwen3_vl")
@pytest.mark.slow(cases=1)
def test_replies_share_the_tower_and_resume(command, calls, tmp_path):
    flags = "--method", "fastv", "divprune", "--timed", 0
    table = command("eval", *flags)[1]
    assert (calls.count("encode"), calls.count("reply")) == (2, 12)
    assert "| stock    | 2/4   | 50.0% |" in table
    calls.clear()
    next((tmp_path / "work" / "replies").iterdir()).write_text("{")
    assert (command("eval", *flags)[1], calls) == (table, ["reply"])
    calls.clear()
    picture(9).save(tmp_path / "0.png")
    command("eval", *flags)
    assert (calls.count("encode"), calls.count("reply")) == (1, 6)


@only_on("llava")
def test_long_answers_get_partial_credit(command, questions, tmp_path, monkeypatch):
    texts = iter(["one two six", "one two ten"] * 2 + ["one two six"] * 4)  # the stock model's and ours, in turn
    monkeypatch.setattr(evaluator, "scored_text", lambda *_: next(texts, ""))
    monkeypatch.setattr(evaluator.Evaluator, "times", times_by(lambda one: 1 if one.settings else 2))
    lines = [json.loads(line) for line in questions.read_text().splitlines()]

    def run(name, *flags, **fields):
        questions.write_text("\n".join(json.dumps(line | fields) for line in lines))
        status, out, err = command(name, "--method", "fastv", "--json", *flags)
        assert status == 0
        return json.loads(out), err

    assert [one["right"] for one in run("eval", metric="contains", answers="six")[0]["results"]] == [4, 2]
    long = {"metric": "words", "answers": ["other words", "one two six and ten"]}  # the stored replies are rescored
    report, err = run("eval", "--plot", tmp_path / "plot.svg", **long)
    assert [one["score"] for one in report["results"]] == pytest.approx([0.75, 0.75])
    assert report["results"][1]["agreement"] == pytest.approx(5 / 6)
    assert report["results"][1]["share"]["high"] > 1
    assert "4 of the stock model's long replies reached the most new tokens" in err
    (trial,) = run("tune", "--quality", 0.6, "--out", tmp_path / "p.json", metric="words", answers=None)[0]["tried"]
    assert sorted(trial[half]["share"]["value"] for half in ("search", "check")) == pytest.approx([2 / 3, 1])


@only_on("llava")
def test_each_metric_has_its_own_length_of_reply(toy, checkpoint, questions, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "METRICS", METRICS | {"words": METRICS["words"]._replace(new_tokens=24)})
    model, processor, (short, *_) = toy.lean(), load_processor(checkpoint), read_questions([questions])
    model.generation_config.suppress_tokens = processor.tokenizer.all_special_ids
    asker = evaluator.Evaluator(str(checkpoint), model, processor, WorkFolder(tmp_path / "w"), None, lambda all, _: all)
    replies = asker.replies([asker.candidate("ours", leanvlm.FastV())], [short, replace(short, metric="words")])
    assert [len(reply["text"].split()) for reply in replies["ours"]] == [16, 24]


@only_on("llava")
@pytest.mark.parametrize(("metric", "length"), [("contains", 16), ("words", 24)])
def test_the_command_leaves_the_length_to_the_metric(cli, checkpoint, questions, tmp_path, monkeypatch, metric, length):
    monkeypatch.setattr(evaluator, "METRICS", METRICS | {"words": METRICS["words"]._replace(new_tokens=24)})
    line = json.loads(questions.read_text().splitlines()[0])
    questions.write_text(json.dumps(line | {"metric": metric, "answers": ["one two six ten"]}))
    status, out, _ = cli("eval", questions, "--model", checkpoint, "--timed", 0, "--json", "--work", tmp_path / "w")
    assert (status, json.loads(out)["max_new_tokens"]) == (0, length)


def test_special_tokens_part_the_words_of_a_reply():
    backend = Tokenizer(models.BPE({"1": 0, "2": 1}, []))
    backend.decoder = decoders.Fuse()
    cells = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=["<cell>"])
    processor = SimpleNamespace(tokenizer=cells, decode=cells.decode)
    assert evaluator.scored_text(processor, [2, 0, 1, 2, 1, 2]) == "12 2"


@only_on("idefics3", "megrezo", "qwen3_vl")
def test_timings_share_nothing(command, calls, toy, monkeypatch):
    command("eval", "--method", "fastv", "--timed", 0)
    calls.clear()
    model, runs = toy.lean(), []
    towers = [
        next(part for part in one.get_encoder("image").modules() if isinstance(part, torch.nn.ModuleList))
        for one in (model, stock_twin(model))
    ]
    kind = type(towers[1][0])
    assert isinstance(towers[0][0], kind)  # so that one count covers both models
    real = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: runs.append(1) or real(*args, **kwargs))
    table = command("eval", "--method", "fastv", "--timed", 2)[1]
    depth = len(towers[0])
    assert len(runs) == depth * calls.count("reply") == depth * (1 + 2 * 2)  # a warm-up, and 2 settings x 2 questions
    assert (command("eval", "--method", "fastv", "--timed", 2)[1], len(runs)) == (table, 5 * depth)


@pytest.mark.parametrize(
    ("name", "flags", "line", "reason"),
    [
        ("eval", [], "{", "line 5: not valid JSON"),
        ("tune", [], '{"image": "no.png", "question": "?"}', "line 5: There is no image file"),
        (
            "eval",
            [],
            '{"image": "0.png", "question": "<image> <|image_pad|> (<image>./</image>)"}',
            "line 5: The question contains",
        ),
        ("eval", ["--plot", "plot.txt"], "", "End its name in"),
        ("eval", ["--plot", "plot.png", "--timed", 0], "", "measures none"),
        ("eval", ["--pruning", "absent.json"], "", "Cannot read absent.json"),
        ("eval", ["--pruning", "{x"], "", "--pruning is not valid JSON"),
        ("tune", ["--quality", 98], "", "--quality must be a share"),
        ("tune", ["--sample", 1], "", "at least two images"),
        ("tune", ["--out", "q.jsonl"], "", "would replace the input"),
    ],
)
@only_on("idefics3", "megrezo", "qwen3_vl")
def test_mistakes_come_before_the_model(command, questions, monkeypatch, name, flags, line, reason):
    monkeypatch.chdir(questions.parent)
    monkeypatch.setattr("leanvlm.runtime.loader.load", None)
    questions.write_text(f"{questions.read_text()}\n{line}")
    status, out, err = command(name, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert reason in err


@only_on("llava")
def test_a_missing_extra_gives_the_install_line(command, monkeypatch):
    monkeypatch.setattr(scoreboard, "find_spec", lambda name: None)
    assert "pip install matplotlib" in command("eval", "--plot", "plot.png")[2]


@only_on("llava")
def test_newer_formats_are_refused(command, tmp_path):
    (tmp_path / "work").mkdir()
    for name in ("work/leanvlm-work.json", "pruning.json"):
        (tmp_path / name).write_text('{"format": 3}')
    assert "Upgrade leanvlm" in command("eval")[2]
    with pytest.raises(ValueError, match="Upgrade leanvlm"):
        leanvlm.read_pruning(tmp_path / "pruning.json")


@only_on("idefics3", "megrezo", "qwen3_vl")
@pytest.mark.slow(cases=1)
def test_what_tune_writes_loads_in_every_command(command, cli, toy, checkpoint, questions, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator.Evaluator, "times", times_by(lambda one: 1 if one.settings else 2))
    lines = [{**json.loads(line), "answers": None} for line in questions.read_text().splitlines()]
    questions.write_text("\n".join(map(json.dumps, lines)))
    out, model = tmp_path / "pruning.json", ("--model", checkpoint)
    harmless = {"method": "fastv", "pruning_loc": [7]}  # after the last layer
    status, text, _ = command(
        "tune", "--pruning", '{"method": "random", "keep": 0.03}', json.dumps(harmless), "--out", out
    )
    assert (status, "too few to tell" in text, "agreement" in text) == (0, True, True)
    assert leanvlm.read_pruning(out) == leanvlm.FastV(pruning_loc=[7])
    for arguments in (
        ["ask", SAMPLE_IMAGE, "w20", *model, "--max-new-tokens", 1],
        ["show", SAMPLE_IMAGE, "w20", *model, "--max-new-tokens", 1, "--out", tmp_path / "shown.png"],
        ["convert", checkpoint, tmp_path / "converted"],
        ["bench", *model, "--rounds", 1, "--new-tokens", 1],
        ["eval", questions, *model, "--work", tmp_path / "work", "--max-new-tokens", 1],
    ):
        if (arguments[0], toy.family) == ("show", "megrezo"):  # it has nothing to draw
            continue
        pruning = json.loads(cli(*arguments, "--pruning", out, "--json")[1])["pruning"]
        assert pruning.get("fastv pruning_loc=[7]", pruning) == leanvlm.read_pruning(out).to_dict()


def test_the_usual_candidates_fit_each_family(toy):
    assert len(tuning.usual_candidates(toy.lean().config)) >= 6


def tuned(count, wrong, target=0.95):
    """Tune candidates that take 1, 2, ... seconds against the stock model's 10, and fail where `wrong` says."""
    questions = [Question(str(n), "set", "", None, str(n), "?", ("1",), "relaxed") for n in range(count)]
    check = set(tuning.split_questions(questions)[1])
    seconds = {"stock": 10, **{name: place for place, name in enumerate(wrong, 1)}}

    def replies(candidates, asked):
        sizes = dict.fromkeys(("cache_bytes", "keep", "tower_keep"), 1)
        return {
            one.name: [
                {"text": "0" if one.settings and wrong[one.name](int(q.id), q in check) else "1", **sizes}
                for q in asked
            ]
            for one in candidates
        }

    fake = SimpleNamespace(
        stock=Candidate("stock", None),
        replies=replies,
        times=lambda candidates, asked: {one.name: [seconds[one.name]] for one in candidates},
    )
    candidates = [Candidate(name, None, leanvlm.FastV()) for name in reversed(wrong)]
    result = tuning.tune(fake, candidates, questions, target, 1)
    return result.name, result.verdict, [trial["name"] for trial in result.tried]


def test_tune_takes_the_fastest_that_holds_on_unseen_questions():
    wrong = {
        "bad": lambda number, unseen: number % 2,
        "lucky": lambda number, unseen: unseen and number % 2,
        "good": lambda number, unseen: False,
        "slow": lambda number, unseen: False,
    }
    assert tuned(200, wrong) == ("good", tuning.CONFIRMED, ["bad", "lucky", "good"])
    assert tuned(10, {"good": wrong["good"]})[:2] == ("good", tuning.TOO_FEW)
    assert tuned(200, {"bad": wrong["bad"]}) == ("none", tuning.STOCK, ["bad"])


def test_the_halves_share_no_image_and_split_every_set():
    questions = [Question(str(n), "ab"[n >= 12], "", None, str(n // 3), "?", (), "relaxed") for n in range(24)]
    search, check = tuning.split_questions(questions)
    assert not {one.image_digest for one in search} & {one.image_digest for one in check}
    assert [[one.group for one in half] for half in (search, check)] == [["a"] * 6 + ["b"] * 6] * 2


@pytest.mark.parametrize("method", ["auto", "sparsevlm", "visionzip", "none"])
def test_show_draws_a_panel_for_each_stage(cli, checkpoint, toy, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    if toy.family == "megrezo":
        assert "no place in the picture" in cli("show", SAMPLE_IMAGE, "w20", "--model", checkpoint)[2]
        return
    out = cli("show", SAMPLE_IMAGE, "w20", "--model", checkpoint, "--method", method, "--max-new-tokens", 1, "--json")[
        1
    ]
    stages = {"auto": 1, "sparsevlm": 3, "visionzip": 1, "none": 0}[method]
    assert len(json.loads(out)["stages"]) == 1 + stages
    colours = np.asarray(Image.open("sample-pruning.png"))
    assert (colours == drawing.LINE).all(-1).any()


def test_the_picture_puts_native_patches_where_they_are():
    toy, image = SmallVLMToy(), picture(0).resize((44, 16))  # as large as the processor makes it
    model, processor = toy.lean({"method": "fastv"}), toy.processor(tokenizer(toy.image_token))
    inputs = chat_inputs(processor, [([image], "w20")])
    report = model(**inputs, output_pruning=True).pruning[0]
    _, stage = drawing.panels(model, inputs, model.config.pruning_settings(), report)
    assert np.allclose((stage.view.tiles[0].permute(1, 2, 0).numpy() + 1) * 127.5, image, atol=0.01)
    assert (stage.fates[0] == drawing.KEPT).nonzero().tolist() == [
        [*divmod(column - 1, 11)] for column in report.stages[0].kept.tolist()
    ]


def test_show_never_replaces_its_image(cli, tmp_path):
    picture(0).save(tmp_path / "a.png")
    assert "would replace the image" in cli("show", tmp_path / "a.png", "?", "--out", tmp_path / "a.png")[2]


def test_the_picture_puts_tokens_and_patches_where_they_are():
    toy, image = Idefics3Toy(), Image.new("RGB", (48, 48), "white")
    image.paste(picture(0).resize((12, 12), Image.NEAREST), (30, 6))  # in the top right tile
    model = toy.lean({"method": "fastv", "tower": {"tiles": 2, "merge_below": 0.05}})
    inputs = chat_inputs(toy.processor(tokenizer()), [([image], "w20")])
    report = model(**inputs, output_pruning=True).pruning[0]
    given, tower, stage = drawing.panels(model, inputs, model.config.pruning_settings(), report)
    assert (given.view.grid, tower.view.grid) == ((4, 4), (2, 2))
    assert (tower.fates[1, 3:9, 3:9] == drawing.KEPT).all()
    assert (tower.fates[2] == drawing.MERGED).float().mean() > 0.8
    assert torch.equal(stage.view.columns[stage.fates == drawing.KEPT], report.stages[0].kept)
    assert torch.equal(stage.view.columns[stage.fates == drawing.DROPPED], report.stages[0].dropped)
