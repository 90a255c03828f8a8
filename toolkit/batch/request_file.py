"""Files of requests. A faulty record becomes a request with an error, and stops nothing."""

from functools import partial
from pathlib import Path

from leanvlm.utils.checks import InputError

from ..runtime.hardware import cause_of
from ..storage.dataset_layouts import with_own_names
from ..storage.files import file_named, read_json
from ..storage.record_files import Record, read_records
from .request import NO_DEFAULTS, Defaults, Request, RequestMaker
from .request_fields import EXAMPLE, FIELDS, JSON_FIELDS, check_names, dialogue_of, history_of, options_of, source_named

DEEPEST_ID = 100


def read_requests(
    path: Path, defaults: Defaults = NO_DEFAULTS, image_folder: Path | None = None, model: str | None = None
) -> list[Request]:
    """With `model`, a request that names another one is refused."""
    maker, locate = RequestMaker(), partial(source_named, listed_in=path, folder=image_folder)

    def request_of(number: int, record: Record) -> Request:
        request = Request(number, record.place, number, error=record.error)
        if record.error:
            return request
        try:
            fields = with_own_names(record.fields)
            request = request._replace(id=_checked_id(fields.get("id", number)))
            check_names(record.fields, model)
            request = request._replace(dialogue=dialogue_of(fields, defaults, locate))
            options = options_of(fields, defaults.options, partial(file_named, listed_in=path))
            return maker.make(request, request.dialogue, options)
        except Exception as error:
            return request._replace(error=cause_of(error))

    requests = [request_of(*pair) for pair in enumerate(read_records(path, FIELDS, JSON_FIELDS), 1)]
    if not requests:
        raise InputError(f"{path} has no requests. Write one per line: {EXAMPLE}")
    if all(request.error for request in requests):
        raise InputError(f"{path} has no valid request. {requests[0].place.capitalize()}: {requests[0].error}")
    return requests


def read_messages(path: Path, image_folder: Path | None = None, model: str | None = None) -> Defaults:
    """A list of messages, or an object that holds them, and may hold a system prompt and options too."""
    content = read_json(path)
    fields = content if isinstance(content, dict) else {"messages": content}
    try:
        fields = with_own_names({name: value for name, value in fields.items() if value is not None})
        check_names(fields, model)
        if "messages" not in fields or fields.keys() & {"question", "prompt"}:
            raise InputError('give the whole conversation as messages: [{"role": "user", "content": "..."}].')
        history = history_of(fields, partial(source_named, listed_in=path, folder=image_folder), takes_media=True)
        return Defaults(None, history, options_of(fields, NO_DEFAULTS.options, partial(file_named, listed_in=path)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _checked_id(value: object, depth: int = 0) -> object:
    """What JSON barely reads, it may fail to write."""
    if depth > DEEPEST_ID:
        raise InputError("'id' is nested too deep. Give a text or a number.")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _checked_id(part, depth + 1)
    return value
