"""Inputs for the batch job, and a reader of its output."""

import json


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(*lines):
    """A string is a line as it is."""
    texts = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines)
    return "".join(f"{text}\n" for text in texts)


def records(path):
    """By the input's line number. None may be there twice."""
    found = [json.loads(line) for line in path.read_text().splitlines()]
    by_line = {int(record["id"].rpartition("_")[2]): record for record in found}
    assert len(by_line) == len(found)
    return by_line
