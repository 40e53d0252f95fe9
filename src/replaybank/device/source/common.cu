// Every kernel takes a page that the host has filled, the offset of its job there, and up to three new arrays.
// Every loop strides by the size of the block and of the grid, so any size gives the same result.
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define ARGUMENTS u8 *page, i64 job_at, u8 *first_out, u8 *second_out, u8 *scratch
// The block's threads share out `count` items: in turn, or in one stretch each.
#define IN_TURN(i, count) for (int i = THREAD; i < (count); i += THREADS)
#define IN_STRETCH(i, count) \
    for (int each = ((count) + THREADS - 1) / THREADS, i = THREAD * each, stop = min(i + each, count); i < stop; i++)

FN u64 little_endian(const u8 *at, int bytes) {
    u64 value = 0;
    for (int i = 0; i < bytes; i++) value |= (u64)at[i] << 8 * i;
    return value;
}

FN u64 block_sum(u64 value) {
    u64 nothing = 0, total, unused;
    scan(value, nothing, total, unused);
    return total;
}

// How frames make an observation: `Layout`, in storage/layout.py.
struct Stack {
    i64 depth, height, width;
    i64 unit;       // the bytes of a frame that lie together
    i64 item;       // the size of the floats that its bytes stand for, or 0
    const u8 *values;  // those 256 floats
};

// Where a byte of one frame of a stack lies in the observation, counted in bytes as they are stored.
FN int place_in_stack(const Stack &stack, int slot, int at) {
    const int unit = stack.unit;
    if (unit == (int)(stack.height * stack.width)) return slot * unit + at;
    return (at / unit * (int)stack.depth + slot) * unit + at % unit;
}

// Rice codes: see codec/rice/groups.py and codec/colours.py.
enum { GREY, PLANES, PIXELS };
enum { GROUP = 32, LEFT = 8 };

FN int guide_distance(int colours, int width) {
    const int row = colours == PIXELS ? width / 3 : width;
    return (GROUP + row - 1) / row * row;
}

FN int whole_groups(int bytes) { return (bytes + GROUP - 1) / GROUP * GROUP; }

// An address below zero is the complement of an offset: into the page for `from`, and into the output for `to`.
struct Move { i64 from, to, size; };
struct MoveJob { i64 moves_at, count; };

KERNEL move(ARGUMENTS) {
    const MoveJob job = *(const MoveJob *)(page + job_at);
    for (int number = BLOCK; number < job.count; number += BLOCKS) {
        const Move one = ((const Move *)(page + job.moves_at))[number];
        const u8 *from = one.from < 0 ? page + ~one.from : (const u8 *)one.from;
        u8 *to = one.to < 0 ? first_out + ~one.to : (u8 *)one.to;
        const int size = one.size, head = ((u64)from ^ (u64)to) & 7 ? size : min(size, (int)(-(u64)to & 7));
        const int words = (size - head) / 8, tail = head + 8 * words;
        IN_TURN(i, head) to[i] = from[i];
        IN_TURN(i, words) ((u64 *)(to + head))[i] = ((const u64 *)(from + head))[i];
        IN_TURN(i, size - tail) to[tail + i] = from[tail + i];
    }
}
