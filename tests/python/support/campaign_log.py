"""Reads what faulty_job.py has told, and tells it when to end."""

import json


def records_in(directory):
    log = directory / "log"
    return list(map(json.loads, log.read_text().split("\n")[:-1])) if log.exists() else []


def endings_in(directory):
    return {r["rank"]: (r["end"], r["digest"]) for r in records_in(directory) if "end" in r}


def ask_to_end(directory):
    (directory / "next").write_text("0")
    (directory / "next").rename(directory / "last")
