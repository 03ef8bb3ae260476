"""safetensors files of any types, as {name: (type, shape, bytes)}."""

import json
import struct

WIDTHS = {"I64": 8, "F32": 4, "BF16": 2, "F16": 2, "BOOL": 1, "DYNAMIC8": 4, "UDYNAMIC8": 4}


def read_raw(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header = {name: entry for name, entry in json.loads(raw[8:start]).items() if name != "__metadata__"}
    for entry in header.values():
        first, end = entry["data_offsets"]
        assert first == end or (start + first) % WIDTHS[entry["dtype"]] == 0
    return {
        name: (each["dtype"], each["shape"], raw[start + each["data_offsets"][0] : start + each["data_offsets"][1]])
        for name, each in header.items()
    }


def write_raw(path, tensors):
    header, data = {}, b""
    for name, (kind, shape, raw) in tensors.items():
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
