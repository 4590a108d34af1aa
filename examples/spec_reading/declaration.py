"""The columns that `cache.json` may declare (section 2)."""

import numpy as np

from .manifests import require

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LIST_DTYPES = ["float16", "float32", "float64", "int32", "int64", "uint32", "uint64"]
# For each dtype, the NumPy type that holds its bytes.
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in [*LIST_DTYPES, *INTEGERS, "bool"]}
DTYPES |= {f"float8_{name}": np.dtype("u1") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
DTYPES["bfloat16"] = np.dtype("<u2")


def check_declaration(cache):
    require(cache["format"] == "featcache", "15", "cache.json is of another format")
    names, axes, types = [], set(), {}
    for column in cache["columns"]:
        names.append(column["name"])
        if tensor := column.get("tensor"):
            encodings = ["bytes", "zstd"] + ["list"] * (tensor["dtype"] in LIST_DTYPES)
            if tensor["dtype"] in ("float32", "float16", "bfloat16") and tensor["encoding"] == "int8":
                allowed = tensor["shape"] and tensor["finite"] and "int8" in cache.get("features", [])
                require(allowed, "3.9", f"{column} needs an axis, finite values and the feature int8")
                encodings.append("int8")
            require(
                tensor["dtype"] in DTYPES and tensor["encoding"] in encodings, "2.4", f"{column} is not allowed"
            )
            require(
                all(isinstance(a, str) or a >= 1 for a in tensor["shape"]), "2.3", f"{column} has an empty axis"
            )
            axes |= {axis for axis in tensor["shape"] if isinstance(axis, str)}
        else:
            types[column["name"]] = column["type"]
    names += axes
    require(
        all(name.isprintable() and name[:1] not in ("", "_") for name in names), "2.6", f"Bad name in {names}"
    )
    require(len({name.lower() for name in names}) == len(names), "2.6", f"A name occurs twice in {names}")
    for field, other in [("key", "binary"), ("partition_by", "bool")]:
        allowed = [*INTEGERS, "string", other]
        require(all(types.get(name) in allowed for name in cache[field]), "2.7", f"{field} has a bad column")
    require(cache["key"], "2.7", "There is no key")
