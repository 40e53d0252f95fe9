"""The match codec's format.

A *picture* is a frame with the channels of each pixel side by side. Pictures are numbered in the order of
their arrival, whatever their lane, and picture 0 is all zeros. Each has a record, and a row in `links`: the
record's end, and the numbers of two earlier pictures, its *parent* and its *key*, or 0 for none.

A record as long as a frame is the picture itself, and is called *raw*. Only a raw picture can be a key, so
decoding a picture takes one chain of parents and no more.

Any other record has 16-bit *tokens* at its end, the first token last, and their operands at its start. A
token's bits 0-3 count pixels to take from the operands as they are. Bits 8-15 then count pixels to copy from
elsewhere; a count of LONG + n stands for LONG * (n + 1). Bits 4-7, the *kind*, say from where: a source, and
a displacement from the place that is being written. Fixed fields let the decoder run with almost no branch.

    kind     source and displacement                    operand
    0-3      those of one of the last four operands     none
    4-7      PARENT or KEY: 0; ABOVE: -row; LEFT: -1    none
    8-11     the same sources, near                     one byte
    12-15    the same sources, far                      two bytes

ABOVE and LEFT are both the picture itself, and such a copy may overlap its own result. `base` gives the
displacement that an operand is added to. Tokens with an operand fill slots 0-3 in turn, which start as ABOVE.

The kernels bake these numbers in, and saved buffers depend on them: they never change.
"""

from replaybank.codec.machine import inline
from replaybank.codec.table import own_columns

PARENT, KEY, ABOVE, LEFT = range(4)  # a kind's low two bits
RECENT, FIXED, NEAR, FAR = range(0, 16, 4)  # its high two
MAX_LITERALS = 15
LONG = 240
MAX_LENGTH = LONG * (256 - LONG)
MAX_PIXEL = 4  # bytes, so that one wide copy holds a token's literals
WIDE = 64  # the bytes of a wide copy, which may read and write that far past what it needs
MAX_CHAIN = 64  # coded pictures from any one back to the start of its chain

PARENT_OF, KEY_OF, END, LINK = range(4)  # the columns of `links`, and their number
LINKS, ADDRESSES, FORM = own_columns(3)
PIXEL, PLANAR, ROW = range(3)  # the entries of a log's `form`; a pixel is in bytes, and a row in pixels


@inline
def operand_size(kind: int) -> int:
    return max((kind >> 2) - 1, 0)


@inline
def base(kind: int, row: int) -> int:
    """A kind's displacement in pixels, before its operand is added."""
    span, source = 1 << 8 * operand_size(kind), kind & 3
    if kind < FIXED:
        return -row
    return -span if source == LEFT else -(span // 2) - (row if source == ABOVE else 0)


@inline
def length_of(code: int) -> int:
    return code if code < LONG else LONG * (code - LONG + 1)
