"""Fit the vendor runtime's constants and intervals on published latencies, and write them into a predictor's card.

    python benchmarks/fit_engine.py [FOLDER] [--predictor DIR]

Run it after every training of the shipped predictor.
"""

import argparse
import json
from pathlib import Path

from published import add_folder, vendor_fit

from cdmpp.predictor.trained import SHIPPED, Predictor
from cdmpp.profiler.training.card import card_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    parser.add_argument("--predictor", type=Path, default=SHIPPED)
    args = parser.parse_args()
    predictor = Predictor(args.predictor)
    entry = vendor_fit(args.folder, predictor, as_new_chip=True).card_entry()
    fits = predictor.card.get("whole_models", {}) | {"vendor": entry}
    for name, content in card_files(predictor.card | {"whole_models": fits}).items():
        (args.predictor / name).write_bytes(content)
    print(json.dumps({key: entry[key] for key in ("constants", "interval", "errors")}, indent=1))


if __name__ == "__main__":
    main()
