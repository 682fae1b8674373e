"""Reads the records that a command wrote."""

import json


def private_of(folder):
    return folder.with_name(f"{folder.name}.private")


def record_of(folder):
    return json.loads((folder / "frism/record.json").read_text())


def losses(out, stage=0):
    return [step["loss"] for step in record_of(out)["history"][stage]]
