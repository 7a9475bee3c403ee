"""Fetch the JSON files that describe a model on the Hugging Face Hub. This needs no torch."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from cdmpp.errors import ModelError
from cdmpp.files.text import decode
from cdmpp.zoo.language_models.quantisation import SIDE_FILES

_CONFIG = "config.json"


def fetch_config(name: str) -> dict[str, Any]:
    try:
        path = hf_hub_download(name, _CONFIG)
    except errors.HFValidationError:
        raise ModelError(f"hf:{name} is no name on the Hub. Write it as hf:ORG/NAME.") from None
    except errors.GatedRepoError:
        raise ModelError(f"hf:{name} is gated. Ask for access on its page, and then set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"The Hub has no model {name}. If it is private, set HF_TOKEN.") from None
    except errors.LocalEntryNotFoundError as error:
        if status := getattr(getattr(error.__cause__, "response", None), "status_code", None):
            raise ModelError(f"The Hub refuses the config of {name}, with HTTP status {status}.") from None
        raise ModelError(f"The config of hf:{name} is not cached, and the Hub is offline or out of reach.") from None
    except errors.EntryNotFoundError:
        raise ModelError(f"The Hub has no config.json for {name}, so transformers cannot build it.") from None
    except OSError as error:
        raise ModelError(f"Cannot fetch the config of hf:{name}: {_first_line(error)}.") from None
    return _object_in(path, name)


def fetch_side_files(name: str) -> dict[str, dict[str, Any]]:
    """Those that the checkpoint has of the files that describe a quantisation. Offline, those that are cached."""
    found = {}
    for file in SIDE_FILES:
        try:
            found[file] = _object_in(hf_hub_download(name, file), name)
        except errors.EntryNotFoundError:
            continue
        except OSError as error:
            raise ModelError(f"Cannot fetch the {file} of hf:{name}: {_first_line(error)}.") from None
    return found


def _first_line(error: OSError) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _object_in(path: str, name: str) -> dict[str, Any]:
    try:
        stated = json.loads(decode(Path(path).read_bytes()))
    except ValueError:
        stated = None
    if not isinstance(stated, dict):
        raise ModelError(f"The {Path(path).name} of hf:{name} holds no JSON object.")
    return stated
