"""A decoder in C alone, for compilers and CPUs that have no Python: its program, and the memory that it reads."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import numpy as np

import train_elt as elt
from eltkit import elz
from eltkit.codec import coder, kernels, machine, native, predictor
from eltkit.codec.scorer import exactly
from eltkit.codec.text import spell

PAGE = 4096


def build(compiler, extra_flags, folder):
    main = Path(__file__).with_suffix(".c").read_text("utf-8")
    (folder / "kernels.c").write_text(kernels.source(), "utf-8")
    (folder / "main.c").write_text(predictor.source(elt) + native.c_file("range_coder.c") + main, "utf-8")
    flags = [*native.FLAGS.split(), *extra_flags.split()]
    subprocess.run([compiler, *flags, "kernels.c", "main.c", "-lm", "-o", "decoder"], cwd=folder, check=True)
    return folder / "decoder"


class Image:
    """Blocks of this process's memory, end to end after a page for the Job."""

    def __init__(self):
        self.memory = bytearray(PAGE)
        self.blocks = []  # (address, size, offset in the image)
        self.pointers = []

    def add(self, address, size):
        offset = len(self.memory)
        self.blocks.append((address, size, offset))
        self.memory += ctypes.string_at(address, size) + bytes(-size % machine.ALIGNMENT)
        return offset

    def relocate(self, place):
        """Turn the address that is stored at a place into an offset, unless it is null."""
        if address := int.from_bytes(self.memory[place : place + 8], "little"):
            [moved] = (offset + address - start for start, size, offset in self.blocks if 0 <= address - start < size)
            self.memory[place : place + 8] = moved.to_bytes(8, "little")
            self.pointers.append(place)

    def add_program(self, program):
        for address, tensor in program.memory.items():
            self.add(address, tensor.untyped_storage().nbytes())
        table = self.add(program.address, program.table.nbytes)
        first_operand = table + machine.INSTRUCTION.fields["operands"][1]
        for number, operand in np.ndindex(program.table["operands"].shape):
            self.relocate(first_operand + number * machine.INSTRUCTION.itemsize + operand * machine.OPERAND.itemsize)

    def add_bytes(self, data):
        address = ctypes.cast(data, ctypes.c_void_p).value
        self.add(address, len(data) + 1)  # with its closing zero, so that no block is empty
        return address

    def add_settings(self, settings):
        for data in settings._objects.values():  # what its pointers keep alive
            self.add_bytes(data)
        offset = self.add(ctypes.addressof(settings), ctypes.sizeof(settings))
        for name, kind in settings._fields_:
            if kind is ctypes.c_char_p:
                self.relocate(offset + getattr(type(settings), name).offset)
        return ctypes.addressof(settings)

    def finish(self, numbers, addresses):
        job = np.array([*numbers, *addresses], np.int64).tobytes()
        self.memory[: len(job)] = job
        for index in range(len(numbers), len(numbers) + len(addresses)):
            self.relocate(8 * index)
        return np.array([len(self.memory), len(self.pointers), *self.pointers], np.int64).tobytes() + self.memory


@exactly()
def image_of(run, blob):
    """All that the C's Job needs. Nothing here has seen the text."""
    _, body = elz.unseal(blob)
    fields, settings, code = elz.split_body(body)
    scorer = coder.scorer_of(run, fields, settings)
    program = scorer.network.program
    mixer = scorer.predictor().mixer
    image = Image()
    image.add_program(program)
    numbers = [len(program.table), machine.SLOTS, program.results.strides[0], run.tokenizer.size, fields.tokens]
    numbers += [run.tokenizer.bos_id, scorer.windows.span, scorer.windows.stride, len(code)]
    addresses = [program.address, scorer.network.tokens.ctypes.data, program.results.ctypes.data]
    addresses += [image.add_bytes(code), image.add_settings(mixer.settings) if mixer.enabled else 0]
    return image.finish(numbers, addresses)


def decode(command, run, blob):
    """The text, and the SHA-256 of all its distributions."""
    output = subprocess.run(command, input=image_of(run, blob), stdout=subprocess.PIPE, check=True).stdout
    token_bytes = len(output) // (run.tokenizer.size + 1)
    tokens = np.frombuffer(output[-token_bytes:], np.int64).tolist()
    return spell(run.tokenizer, tokens), hashlib.sha256(output[:-token_bytes]).hexdigest()
