"""Readers that follow the rules of the programs that cktune exports for, and share no code with it.

The sources are PyTorch's Tunable.cpp, hipBLASLt's UserDrivenTuningParser.cpp in both its forms,
and AITER's tuned_gemm.py.
"""

import io

_OVERRIDE_FIELDS = (
    "transA",
    "transB",
    "batch_count",
    "m",
    "n",
    "k",
    "a_type",
    "b_type",
    "c_type",
    "compute_type",
    "solution_index",
)
_OVERRIDE_PLACES = 0, 1, 3, 4, 5, 6, 17, 18, 19, 21, 34
_AITER_KEY = "gfx cu_num M N K bias dtype outdtype scaleAB bpreshuffle"


def tunableop_results(text, validators):
    """The solution and its milliseconds by operation and parameters. The first row counts, and
    the whole file is dropped unless it has exactly PyTorch's validators."""
    stated, results = {}, {}
    for parts in (line.split(",") for line in text.splitlines()):
        if parts[0] == "Validator" and len(parts) >= 3:
            stated[parts[1]] = parts[2]
        elif len(parts) >= 4:
            results.setdefault((parts[0], parts[1]), (parts[2], float(parts[3])))
    return results if stated == validators else {}


def hipblaslt_overrides(text, revision):
    """The solution's index by problem. The old reader and the new must agree."""
    lines = text.splitlines()
    if lines[0].partition("Git Version: ")[2] != revision:
        return {}
    by_name, by_place = _overrides(_fields_by_name(lines)), _overrides(_fields_by_place(lines))
    assert by_name == by_place
    return by_name


def _fields_by_name(lines):
    """Each row has a header of its own, which must have the fields in this order."""
    remaining = iter(lines)
    for header in remaining:
        if "transA" in header:
            fields = []
            for name, value in zip(header.split(","), next(remaining).split(","), strict=False):
                if len(fields) < len(_OVERRIDE_FIELDS) and name == _OVERRIDE_FIELDS[len(fields)]:
                    fields.append(value)
            yield fields


def _fields_by_place(lines):
    for cells in (line.split(",") for line in lines):
        if len(cells) == 37:
            yield [cells[place] for place in _OVERRIDE_PLACES]


def _overrides(rows):
    found = {}
    for fields in rows:
        try:
            trans_a, trans_b, batch, m, n, k, *types, index = fields
            key = trans_a, trans_b, int(batch), int(m), int(n), int(k), *types
            if len(fields) == len(_OVERRIDE_FIELDS) and int(index) > 0:
                assert key not in found
                found[key] = int(index)
        except ValueError:
            continue
    return found


def aiter_configs(text):
    """Each row by its key. Two rows with one key are an error."""
    import pandas

    table = pandas.read_csv(io.StringIO(text)).drop_duplicates()
    return table.set_index(_AITER_KEY.split()).to_dict("index")
