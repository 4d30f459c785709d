"""Reading the manifest of an earlier format as one of today's. The folder is not changed."""

from typing import Any


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """The contents of `run.json` in the latest format."""
    if manifest["format_version"] == 1:
        for settings in (member["settings"] for member in manifest["members"]):
            optimizer = settings["train"]["optimizer"]
            if (settings["model"]["name"], optimizer["name"]) == ("pair_block", "muon"):
                optimizer["orthogonalise"] = False  # Muon found no matrix in this model.
        manifest["format_version"] = 2
    for member in manifest["members"]:
        member["settings"]["phases"].setdefault("by", None)  # Before there was a choice.
    return manifest
