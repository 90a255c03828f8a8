"""From a model's DocTags to Markdown, HTML or Docling's JSON, through docling-core."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from leanvlm.utils.checks import InputError

from ..engine.replies import CUT_BY

if TYPE_CHECKING:
    from docling_core.types.doc.document import DoclingDocument

# The tags that docling reads.
BLOCKS = "title|document_index|checkbox_(?:un)?selected|text|page_header|page_footer|inline|formula|caption|picture"
BLOCKS += r"|footnote|code|section_header_level_[1-6]|(?:un)?ordered_list|key_value_region|chart|otsl"
INNER = r"doctag|list_item|(?:loc|link|key|value)_\d+|[felux]cel|nl|[cr]hed|srow|page_break|paragraph|references|group"
BLOCK = re.compile(rf"<({BLOCKS})>(.*?)(?:</\1>|\Z)", re.DOTALL)
TAG = re.compile(rf"</?(?:{BLOCKS}|{INNER}|smiles|form)>")
LESS_THAN = "\U0010fffd"  # stands for the document's own "<", since docling would drop what looks like a tag
OWN_LESS_THAN = re.compile(rf"(?!{TAG.pattern})<(?!_[^<>]*_>)")
WHOLE_PAGE = "<loc_0><loc_0><loc_500><loc_500>"
NO_SCRIPTS = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""


class Page(NamedTuple):
    number: int
    outcome: Mapping[str, Any]  # the fields of its reply, or an `error`
    prompt: str = ""


def require_docling() -> None:
    if find_spec("docling_core") is None:
        raise InputError("Writing a document needs the extra [markdown]. Run: pip install docling-core")


def exported(name: str, pages: Sequence[Page], suffix: str) -> str:
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    by_number = {page.number: _doctags(page) for page in pages}
    tags = [by_number.get(number, "") for number in range(1, max(by_number) + 1)]
    read = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([*tags], None), name)
    values = json.loads(json.dumps(read.export_to_dict(), ensure_ascii=False).replace(LESS_THAN, "<"))
    values["pages"] = {number: page for number, page in values["pages"].items() if int(number) in by_number}
    if suffix == ".json":
        return json.dumps(values, ensure_ascii=False, indent=2) + "\n"
    document = DoclingDocument.model_validate(values)
    if suffix == ".md":
        _disarm_tags(document)
        return document.export_to_markdown() + "\n"
    # As MathML, a formula could carry markup and links of its own.
    return document.export_to_html(formula_to_mathml=False).replace("<head>", f"<head>\n{NO_SCRIPTS}", 1) + "\n"


def _disarm_tags(document: "DoclingDocument") -> None:
    """In Markdown, docling escapes HTML only in plain text. A formula, or code that could close its fence, takes no
    escape, so there a space keeps "<" from opening a tag.
    """
    tables = [table.data for table in document.tables]
    tables += [one.meta.tabular_chart.chart_data for one in document.pictures if one.meta and one.meta.tabular_chart]
    for cell in (cell for table in tables for cell in table.table_cells):
        cell.text = cell.text.replace("<", "&lt;")
    for item in document.texts:
        if item.label == "formula" or (item.label == "code" and "`" in item.text):
            item.text = re.sub("<(?=[A-Za-z/!?])", "< ", item.text)


def _doctags(page: Page) -> str:
    """All of the answer as whole blocks, and then the mark of a page that failed or was cut."""
    answer, blocks, end = page.outcome.get("answer", ""), [], 0
    if answer.startswith("<loc_") and TAG.fullmatch(page.prompt):  # a prompt such as <otsl> has opened the block
        answer = page.prompt + answer
    for match in BLOCK.finditer(answer):
        blocks += [_as_text(answer[end : match.start()]), _block(match[1], match[2])]
        end = match.end()
    mark = ""
    if "error" in page.outcome:
        mark = f"[Page {page.number} is missing. {page.outcome['error']}]"
    elif page.outcome["finish_reason"] == "length":
        cause = CUT_BY.get(page.outcome.get("stop_reason", ""), "It reached its length limit.")
        mark = f"[Page {page.number} is cut off here. {cause}]"
    return "".join([*blocks, _as_text(answer[end:]), _as_text(mark.replace("<", LESS_THAN))])


def _block(name: str, content: str) -> str:
    """docling drops a block or an item that is not closed, and a picture without a place."""
    if name in ("picture", "chart"):  # the tags before a caption or a table name their kind
        head, *rest = re.split("(?=<caption>|<[fe]cel>|<ched>)", content, maxsplit=1)
        content = head + OWN_LESS_THAN.sub(LESS_THAN, "".join(rest))
        return f"<{name}>{content if '<loc_' in head else WHOLE_PAGE + content}</{name}>"
    content += "</list_item>" * (content.count("<list_item>") > content.count("</list_item>"))
    return f"<{name}>{OWN_LESS_THAN.sub(LESS_THAN, content)}</{name}>"


def _as_text(content: str) -> str:
    text = TAG.sub(" ", content).strip()
    return f"<text>{WHOLE_PAGE}{text.replace('<', LESS_THAN)}</text>" if text else ""
