"""`ask` with an --out that is a document."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from leanvlm.batch.doctags import Page, exported
from tests.toolkit.requesting import model_flags, picture, save_pdf, save_speller

pytest.importorskip("docling_core")
pytestmark = pytest.mark.usefixtures("here")
AT = "<loc_1><loc_2><loc_300><loc_400>"
TABLE = f"<otsl>{AT}<ched>Item<ched>Price<nl><fcel>Tea<fcel>3.50<nl></otsl>"
SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(1)>"


def page(number, answer, finish_reason="stop"):
    return Page(number, {"answer": f"<doctag>{answer}", "finish_reason": finish_reason})


def block(name, text):
    return f"<{name}>{AT}{text}</{name}>"


def test_headings_tables_and_pages_keep_their_order():
    pages = [page(1, block("section_header_level_1", "Prices") + TABLE), page(2, ""), page(3, block("text", "End"))]
    lines = [" ".join(line.split()) for line in exported("a", pages, ".md").splitlines() if line.strip("|- :")]
    assert lines == ["## Prices", "| Item | Price |", "| Tea | 3.50 |", "End"]
    stored = json.loads(exported("a", pages, ".json"))
    assert ([*stored["pages"]], stored["texts"][-1]["prov"][0]["page_no"]) == (["1", "2", "3"], 3)


def test_a_prompt_that_is_a_tag_opens_its_block():
    short = Page(1, {"answer": TABLE.removeprefix("<otsl>"), "finish_reason": "stop"}, "<otsl>")
    assert exported("a", [short], ".md") == exported("a", [page(1, TABLE)], ".md")


def test_a_page_that_failed_or_was_cut_is_marked_and_keeps_what_it_has():
    pages = [page(1, f"<text>{AT}Half a sente", "length"), Page(2, {"error": "It is damaged."})]
    text = exported("a", pages, ".md")
    assert text.index("Half a sente") < text.index("Page 1 is cut off") < text.index("Page 2 is missing. It is damaged")


@pytest.mark.parametrize(
    "answer",
    [
        *(block(name, SCRIPT) for name in ("text", "title", "section_header_level_1", "formula", "caption")),
        block("code", f"<_HTML_>{SCRIPT}"),
        f"<unordered_list>{block('list_item', SCRIPT)}</unordered_list>",
        block("code", f"```\n{SCRIPT}"),
        TABLE.replace("Tea", SCRIPT),
        block("chart", f"<bar_chart><ched>Item<nl><fcel>{SCRIPT}<nl>"),
        block("picture", block("caption", SCRIPT)),
        SCRIPT,
    ],
)
def test_a_documents_text_stays_text(answer):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda name, _: tags.append(name), texts.append
    parser.feed(exported(SCRIPT, [page(1, answer)], ".html"))
    assert not {"script", "img"} & {*tags}
    assert SCRIPT in "".join(texts[3:])
    markdown = exported("a", [page(1, answer)], ".md")
    assert "alert(1)" in markdown and ("<script" not in markdown or markdown.count("```") == 2)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return save_speller(tmp_path_factory.mktemp("writer"), ["<doctag>"])


def test_a_pdf_becomes_one_file_and_resumes(cli, writer):
    save_pdf("a.pdf", ["one", "two"])
    command = "ask", "a.pdf", *model_flags(writer), "--json"
    assert json.loads(cli(*command, "--out", "a.md")[1])["answered"] == 2
    text = Path("a.md").read_text()
    assert text.index("Page 1 is cut off") < text.index("Page 2 is cut off")
    Path("a.md").unlink()
    assert json.loads(cli(*command, "--out", "a.md")[1])["earlier"] == 2
    assert Path("a.md").read_text() == text
    Path("a.md").write_text("My notes")
    status, _, said = cli(*command, "--out", "a.md")
    assert (status, "was changed" in said, Path("a.md").read_text()) == (2, True, "My notes")


def test_a_folder_gives_a_file_for_each_document(cli, writer):
    Path("scans/more").mkdir(parents=True)
    save_pdf("scans/a.pdf", ["one"])
    picture(0).save("scans/a.png")
    picture(1).save("scans/more/b.png")
    Path("scans/broken.png").write_text("no image")
    assert cli("ask", "scans", *model_flags(writer), "--out", "converted.html")[0] == 1
    written = sorted(str(path.relative_to("converted")) for path in Path("converted").rglob("[!.]*.html"))
    assert written == ["a.pdf.html", "a.png.html", "broken.html", "more/b.html"]
    assert "Page 1 is missing" in Path("converted/broken.html").read_text()


def test_a_model_without_doctags_needs_a_prompt(cli, llava):
    picture(0).save("a.png")
    status, _, said = cli("ask", "a.png", *model_flags(llava), "--out", "a.md")
    assert (status, "granite-docling" in said) == (2, True)
    assert cli("ask", "a.png", "w20", *model_flags(llava), "--out", "a.md")[0] == 0
    assert cli("ask", "a.png", "w20", *model_flags(llava))[1].strip() in Path("a.md").read_text()
