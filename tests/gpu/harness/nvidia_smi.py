"""Reads what `nvidia-smi` prints: the second opinion on all that gpulet reads from NVML."""

import re
import statistics

MISSING = "nvidia-smi has no such line"
NO_VALUE = ("N/A", "Not Supported")
# The IDs of GPM's metrics, by dmon's column.
GPM_COLUMNS = {
    "gract": 1,
    "smutil": 2,
    "smocc": 3,
    "mmaact": 5,
    "dram": 10,
    "fp64": 11,
    "fp32": 12,
    "fp16": 13,
    "pcitx": 20,
    "pcirx": 21,
    "nvlrx": 60,
    "nvltx": 61,
}
PRIVATE_LINE = re.compile(r"^(\s*(?:(?:Chassis )?Serial Number|GPU PDI|Name)\s+: ).*", re.MULTILINE)


class Section:
    """A part of `nvidia-smi -q`. A line is named by its headings, as in "Clocks/SM"."""

    def __init__(self):
        self.lines = []

    def text(self, *names):
        """Of the first of these lines that has a value. Drivers differ in what they call one.

        `None` if the GPU has no such value, and `MISSING` if this driver prints no such line.
        """
        found = [
            value
            for name in names
            for key, value in self.lines
            if key == name or (name.startswith(f"{key}/") and value in NO_VALUE)
        ]
        return next((v for v in found if v not in NO_VALUE), None) if found else MISSING

    def read(self, convert, *names):
        """A text such as "Unknown Error" stays as it is, and fails only its own comparison."""
        text = self.text(*names)
        try:
            return text if text in (None, MISSING) else convert(text)
        except (KeyError, ValueError):
            return text

    def number(self, *names, times=1):
        return self.read(lambda text: float(text.split()[0]) * times, *names)

    def flag(self, *names):
        return self.read({"Yes": True, "No": False}.__getitem__, *names)

    def total(self, pattern):
        """The sum of the lines whose names match."""
        return total(self.number(key) for key, _ in self.lines if re.fullmatch(pattern, key))

    @property
    def uuid(self):
        return self.text("GPU UUID")

    @property
    def is_mig(self):
        return self.text("MIG Mode/Current") == "Enabled"

    @property
    def process_count(self):
        return sum(key.endswith("/Process ID") for key, _ in self.lines)


def total(values):
    shown = [value for value in values if value is not MISSING]
    known = [value for value in shown if value is not None]
    if texts := [value for value in known if isinstance(value, str)]:
        return texts[0]
    return sum(known) if known else None if shown else MISSING


def parse_query(text):
    """The lines above the first GPU, and each GPU's lines in the order of their indexes."""
    sections, headings = [Section()], []
    for line in filter(str.strip, text.splitlines()):
        if re.fullmatch(r"GPU [0-9A-Fa-f]+:[0-9A-Fa-f:.]+\s*", line):
            sections.append(Section())
            headings = []
            continue
        depth = len(line) - len(line.lstrip())
        name, colon, value = line.strip().partition(" : ")
        headings = [*(each for each in headings if each[0] < depth), (depth, name.strip())]
        if colon:
            sections[-1].lines.append(("/".join(name for _, name in headings), value.strip()))
    return sections[0], sections[1:]


def parse_dmon(text):
    """The mean of each column of `nvidia-smi dmon`. `None` for one that has only dashes."""
    lines = [line.split() for line in text.splitlines()]
    names = next((words[1:] for words in lines if words[:2] == ["#", "gpu"]), [])
    rows = [words for words in lines if len(words) == len(names) and words[:1] != ["#"]]
    means = {}
    for name, column in zip(names, zip(*rows, strict=True), strict=False):
        numbers = [float(cell) for cell in column if cell != "-"]
        means[name] = statistics.fmean(numbers) if numbers else None
    return means


def link_counts(text, name):
    """Each link's number in `nvidia-smi nvlink`, from lines such as "Link 0: CRC Errors: 2"."""
    return [int(n) for n in re.findall(rf"Link \d+: (?:{name}): (\d+)", text)]


def links_up(text):
    """From `nvidia-smi nvlink -s`, which gives a speed for each link that is up."""
    return len(re.findall(r"Link \d+: [\d.]+ GB/s", text))


def without_private_lines(text):
    """Serial numbers, and the command names of processes."""
    return PRIVATE_LINE.sub(r"\1(removed)", text)
