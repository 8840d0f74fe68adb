"""Coverage-guided fuzzing of the file reader, for long runs by hand. It needs `pip install atheris`.

python -m tests.fuzz_headers -max_total_time=600
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckpt_fast", "json"]):
    import ckpt_fast as cf

from tests.test_reader import DATA, entry, read_or_refuse


def main():
    with tempfile.TemporaryDirectory() as folder:
        corpus, path = Path(folder, "corpus"), Path(folder, "case")
        corpus.mkdir()
        for name in cf.dtypes.IN_SAFETENSORS:
            header = {
                "__metadata__": {"k": "v"},
                "w": entry(),
                "v": entry(dtype=name, shape=[2, 8]),
            }
            (corpus / name).write_text(json.dumps(header))

        def try_both_ways(data):
            """As a whole file, and as a header whose length is right."""
            for content in (data, len(data).to_bytes(8, "little") + data + DATA):
                path.write_bytes(content)
                read_or_refuse(path)

        atheris.Setup([*sys.argv, str(corpus)], try_both_ways)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
