"""From a URL to a source: finds out how to reach its files, and which of them exist."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar
from urllib.parse import urlsplit

from workers.checkpoint import hub
from workers.checkpoint.remote import locations
from workers.checkpoint.remote.locations import Bucket, GcsFolder, Location, S3Folder
from workers.checkpoint.remote.source import Objects, RemoteSource, Version
from workers.checkpoint.retries import Kind, RequestFailed, Retry, for_each_file
from workers.checkpoint.sources import MODEL, TEMPLATES, Contents
from workers.errors import CheckpointError

_L = TypeVar("_L", bound=Location)

_PROBES = 16
_USED_TEMPLATES = (f"{TEMPLATES}/default.jinja", f"{TEMPLATES}/tool_use.jinja")


def public_name(model: str) -> str:
    """MODEL without the parts of a URL that may hold credentials."""
    scheme, separator, rest = model.partition("://")
    if not separator:
        return model
    if scheme.lower() in ("s3", "gs", "hf") and not re.match(r"[^/]*[:@]", rest):
        return f"{scheme}://{rest.partition('?')[0]}"
    # A password may hold a slash, so anything up to an @ is suspect once there is a colon.
    rest = re.sub(r"^(?:[^/]*|[^/]*:(?!\d+/)[^?]*)@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest)[0]}"


def open_url(url: str, retry: Retry, contents: Contents, revision: str | None) -> RemoteSource:
    """The source at `url`, with the versions of all files but its shards pinned."""
    location = _parse(url, contents.config)
    if isinstance(location, str):
        commit = hub.resolve(location, revision, contents.config, retry)
        return stream_from_hub(commit, commit.files() & {contents.weights})
    refuse_revision(url, revision)
    location, config = _reach(location, retry.hasty, contents.config)
    source = RemoteSource(Objects(location, retry), {contents.config: config})
    source = pin(source, (contents.weights, *contents.others), guessed=True)
    return _pin_templates(source) if contents.has_templates else source


def stream_from_hub(commit: hub.HubRevision, files: Iterable[str]) -> RemoteSource:
    return pin(RemoteSource(Objects(locations.HubFolder(commit), commit.retry), {}, commit), files)


def reach_bucket(url: str) -> Bucket:
    """A model's folder, with what opening it finds out: its region, and whether it is public."""
    location = _parse(url, MODEL.config)
    if isinstance(location, Bucket):
        return _reach(location, Retry(), MODEL.config)[0]
    raise CheckpointError(f"{url} is not in a bucket")


def refuse_revision(place: str, revision: str | None) -> None:
    """Raises if a revision is given for a place that is not on the hub."""
    if revision:
        raise CheckpointError(
            f"--revision {revision} is for a model on the hub, but {place} is a folder. Leave the "
            "flag out, or give the model as hf://ORG/NAME."
        )


def pin(source: RemoteSource, files: Iterable[str], guessed: bool = False) -> RemoteSource:
    """The source, with the versions of those of `files` that exist."""

    def probe(file: str) -> Version | RequestFailed:
        try:
            return source.objects.version(file)
        except RequestFailed as failure:
            if failure.kind not in (Kind.MISSING, Kind.DENIED):
                raise
            return failure

    names = sorted(set(files) - source.versions.keys())
    answers = for_each_file(probe, names, _PROBES)
    failures = {each.kind: each for each in answers.values() if isinstance(each, RequestFailed)}
    # To someone who may not list it, a bucket denies the files that it lacks. But a server that
    # admits to lacking one means what it says of the others.
    if Kind.DENIED in failures and (Kind.MISSING in failures or not guessed):
        raise failures[Kind.DENIED]
    found = {name: each for name, each in answers.items() if isinstance(each, Version)}
    return replace(source, versions={**source.versions, **found})


def _pin_templates(source: RemoteSource) -> RemoteSource:
    """The source with its named chat templates: all if it can be listed, else those we use."""
    location = source.objects.location
    if isinstance(location, Bucket):
        try:
            listed = Objects(location, source.objects.retry.hasty).names_in(TEMPLATES)
        except RequestFailed:  # Listing takes a permission of its own.
            pass
        else:
            return pin(source, [file for file in listed if file.endswith(".jinja")])
    # Apart from the other guesses: a server may deny a whole folder that it lacks.
    return pin(source, _USED_TEMPLATES, guessed=True)


def _parse(url: str, config: str) -> Location | str:
    """Where the URL points, or for `hf://` the model's name on the hub."""
    name = public_name(url)
    if name != url:
        raise CheckpointError(
            f"give {name} without a login, query or fragment: a URL is shown to clients and in "
            "logs. Credentials come from each host's AWS_* or GOOGLE_* variables, or ~/.netrc."
        )
    scheme, _, rest = url.rstrip("/").partition("://")
    scheme = scheme.lower()
    root, _, path = rest.partition("/")
    if path.endswith((".safetensors", ".json")):
        raise CheckpointError(f"{url} is a file; give the folder that holds {config}")
    if scheme == "hf" and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", rest):
        return rest
    if scheme in ("http", "https") and _has_host(url):
        return locations.WebFolder(url.rstrip("/"))
    is_key = not path or not {"", ".", ".."} & set(path.split("/"))
    if scheme in ("s3", "gs") and re.fullmatch(r"[\w.-]+", root, re.ASCII) and is_key:
        return (S3Folder if scheme == "s3" else GcsFolder)(root, path)
    raise CheckpointError(
        f"cannot load {url}: it must be a folder, a hub name, s3://BUCKET/FOLDER, "
        "gs://BUCKET/FOLDER, https://HOST/FOLDER or hf://ORG/NAME"
    )


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _reach(location: _L, retry: Retry, config: str) -> tuple[_L, Version]:
    """The location as every host should use it, and the version of its config."""
    if isinstance(location, Bucket) and not location.is_set_up():
        # Before the machine's own identity: off a cloud, asking for that only times out.
        try:
            return _find_region(replace(location, public=True), retry, config)
        except RequestFailed as failure:
            # An encrypted or requester-pays bucket turns a stranger away with status 400.
            if failure.kind not in (Kind.DENIED, Kind.OTHER):
                raise
    return _find_region(location, retry, config)


def _find_region(location: _L, retry: Retry, config: str) -> tuple[_L, Version]:
    try:
        return location, Objects(location, retry).version(config)
    except RequestFailed as failure:
        if not isinstance(location, S3Folder) or failure.kind is not Kind.WRONG_REGION:
            raise
        location = replace(location, region=location.ask_region())
        return location, Objects(location, retry).version(config)
