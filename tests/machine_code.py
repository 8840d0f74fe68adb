"""Reads the loops of a compiled CUDA kernel from NVIDIA's disassembler."""

import re
import subprocess
from dataclasses import dataclass
from importlib import metadata

_INSTRUCTION = re.compile(r"/\*\w+\*/\s+(@!?\w+ )?([\w.]+) ?([^;]*);")
_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


@dataclass
class Instruction:
    conditional: bool
    opcode: str
    operands: str

    @property
    def bytes_moved(self):
        name, *flags = self.opcode.split(".")
        sizes = [_ACCESS_BYTES[flag] for flag in flags if flag in _ACCESS_BYTES]
        return (sizes or [4])[0] if name in ("LDG", "STG") else 0

    @property
    def registers(self):
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


@dataclass
class Loop:
    """The longest way round an innermost loop: for a sum, that of its dearest output dtype."""

    path: list[Instruction]

    @property
    def bytes_loaded(self):
        return sum(step.bytes_moved for step in self.path if step.opcode.startswith("LDG"))

    @property
    def instructions_per_byte(self):
        return len(self.path) / sum(step.bytes_moved for step in self.path)

    @property
    def bytes_in_flight(self):
        """The most that a thread has asked for before it uses any, and so has to wait."""
        most, asked, awaited = 0, 0, set()
        for step in self.path:
            loads = step.opcode.startswith("LDG")
            if awaited.intersection(step.registers[loads:]):
                asked, awaited = 0, set()
            if loads:
                first = step.registers[0]
                awaited.update(range(first, first + -(-step.bytes_moved // 4)))
                most = max(most, asked := asked + step.bytes_moved)
        return most


@dataclass
class Kernel:
    registers: int
    loops: list[Loop]


def kernels_in(cubin):
    [tool] = (file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    text = subprocess.check_output([tool.locate(), "-c", cubin], text=True)
    _, *parts = re.split(r"^\.text\.ckpt_(\w+):", text, flags=re.MULTILINE)
    return {name: _kernel(body) for name, body in zip(parts[::2], parts[1::2])}


def _kernel(listing):
    code, labels = [], {}
    for line in listing.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := _INSTRUCTION.search(line):
            code.append(Instruction(bool(found[1]) or "P" in found[3][:3], found[2], found[3]))
    jumps = {
        place: labels[re.search(r"\.L_\w+", step.operands)[0]]
        for place, step in enumerate(code)
        if step.opcode.startswith("BRA")
    }
    spans = [(to, place) for place, to in jumps.items() if to < place]
    loops = [
        Loop(_longest_path(code, jumps, first, last))
        for first, last in spans
        if not any(first <= a and b <= last and (a, b) != (first, last) for a, b in spans)
    ]
    return Kernel(1 + max(number for step in code for number in step.registers), loops)


def _longest_path(code, jumps, first, last):
    paths = {last: [code[last]]}
    for place in range(last - 1, first - 1, -1):
        onward = [jumps[place]] if place in jumps else []
        onward += [place + 1] * (place not in jumps or code[place].conditional)
        if ways := [paths[to] for to in onward if to in paths]:
            paths[place] = [code[place], *max(ways, key=len)]
    return paths.get(first, [])
