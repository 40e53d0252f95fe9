// Decoding, with one block to a frame. docs/internals.md specifies the records, and device/logs.py lays out a log
// and says how much working memory each codec needs. The host has checked every log: nothing is checked here.
enum { TILES, MATCHES, RICE, RAW };

struct Log {
    Stack stack;
    i64 codec, index_width;
    i64 numbers[3];  // tiles: their `Widths`; matches: their `form`
    const u32 *index;
    const i64 *lane_starts;
    const u8 *data;
    const u8 *arrays[3];  // tiles: tiles, blocks and base; matches: links; rice: keys and their ends
};

// One frame of an observation in the output.
struct Target {
    const Stack &stack;
    u8 *observation;
    int slot;
};

FN void put(const Target &to, int at, u8 byte) {
    const int place = place_in_stack(to.stack, to.slot, at);
    if (!to.stack.item) to.observation[place] = byte;
    else if (to.stack.item == 4) ((u32 *)to.observation)[place] = ((const u32 *)to.stack.values)[byte];
    else ((u64 *)to.observation)[place] = ((const u64 *)to.stack.values)[byte];
}

FN void put_zeros(const Target &to) { IN_TURN(at, (int)(to.stack.height * to.stack.width)) put(to, at, 0); }

FN void draw_tiles(const Log &log, int lane, int frame, const Target &to, u8 *work) {
    const u32 OFFSET = (1 << 23) - 1, *index = log.index + lane * log.index_width, entry = index[frame + 1];
    if (entry >> 31) return put_zeros(to);
    const int height = log.stack.height, width = log.stack.width, across = (width + 7) / 8;
    const int places = (height + 7) / 8 * across;
    const int step = log.numbers[0], block_bits = log.numbers[1], tile_bits = log.numbers[2];
    const int key_at = index[frame - (entry >> 23 & 255)] & OFFSET, count = ((entry & OFFSET) - key_at) / step;
    const u8 *changes = log.data + log.lane_starts[lane] + key_at;

    // Of the changes since the key frame, the last to each place wins.
    int *winner = (int *)work, *tile_at = winner + places;
    IN_TURN(place, places) winner[place] = -1;
    __syncthreads();
    IN_TURN(n, count) atomicMax(winner + (little_endian(changes + n * step, step) >> block_bits), n);
    __syncthreads();
    IN_TURN(half, 2 * places) {
        const int n = winner[half / 2];
        const u32 block = n < 0 ? ((const u32 *)log.arrays[2])[half / 2]
                                : little_endian(changes + n * step, step) & ((1 << block_bits) - 1);
        const u64 pair = little_endian(log.arrays[1] + (2 * block + half % 2) * (tile_bits / 4), tile_bits / 4);
        tile_at[2 * half] = pair & ((1 << tile_bits) - 1), tile_at[2 * half + 1] = pair >> tile_bits;
    }
    __syncthreads();

    const bool in_words = width % 4 == 0 && !log.stack.item && log.stack.unit == height * width;
    const int bytes = in_words ? 4 : 1, in_row = width / bytes;
    IN_TURN(i, height * in_row) {
        const int row = i / in_row, column = i % in_row * bytes;
        const int y = row - min(row & ~7, height - 8), x = column - min(column & ~7, width - 8);
        const int tile = tile_at[4 * (row / 8 * across + column / 8) + y / 4 * 2 + x / 4];
        const u8 *pixels = log.arrays[0] + 16 * tile + y % 4 * 4 + x % 4;
        if (in_words) ((u32 *)to.observation)[to.slot * height * in_row + i] = *(const u32 *)pixels;
        else put(to, i, *pixels);
    }
}

// A `Cell` of a picture is a pixel or, while the picture is drawn, the top bit and the place of an earlier pixel
// that it equals.
template <class Cell> FN Cell top_bit() { return (Cell)1 << (8 * sizeof(Cell) - 1); }

enum { PARENT, KEY, ABOVE, BESIDE, SHORT_COPY = 8 };
struct Copy { int at, length, source; };  // `source` is four times the displacement, plus one of those four
struct Token { int literals, kind, length, operand_bytes; };

FN Token token_of(const u8 *record, int size, int number) {
    const int word = little_endian(record + size - 2 * number - 2, 2), code = word >> 8, kind = word >> 4 & 15;
    return {word & 15, kind, code < 240 ? code : 240 * (code - 239), max((kind >> 2) - 1, 0)};
}

FN int source_of(const Token &token, int operand, int row) {
    const int span = 1 << 8 * token.operand_bytes, from = token.kind & 3;
    return 4 * (operand + (from == BESIDE ? -span : -(span / 2) - (from == ABOVE ? row : 0))) + from;
}

// `pixels` counts those before a token. `bytes` counts the operands' bytes from bit 32 up, and below that the
// tokens with an operand.
FN void pass(const Token &token, int pixel, u64 &pixels, u64 &bytes) {
    pixels += token.literals + token.length;
    bytes += (u64)(token.literals * pixel + token.operand_bytes) << 32 | (token.operand_bytes > 0);
}

template <class Cell> FN Cell copied(const Copy &copy, int i, const Cell *parent, const u8 *key, int pixel) {
    const int shift = copy.source >> 2, from = copy.source & 3;
    if (from == PARENT) return parent[copy.at + i + shift];
    if (from == KEY) return little_endian(key + (copy.at + i + shift) * pixel, pixel);
    return top_bit<Cell>() | (copy.at + shift + (i < -shift ? i : i % -shift));
}

// Where a record's tokens end is not known in advance. So all its words are taken for tokens, and those that
// would begin past the picture's end are left out.
template <class Cell>
FN void draw_picture(const Log &log, const u8 *record, int size, const Cell *parent, const u8 *key, Cell *picture,
                     int *work) {
    const int pixel = log.numbers[0], row = log.numbers[2], frame_size = log.stack.height * log.stack.width;
    const int pixels = frame_size / pixel, words = size / 2;
    int *waiting = work, *sources = work + 1;
    Copy *long_copies = (Copy *)(sources + frame_size / 3);
    u64 first_pixel = 0, first_byte = 0, all_pixels, all_bytes;
    IN_STRETCH(n, words) pass(token_of(record, size, n), pixel, first_pixel, first_byte);
    if (THREAD == 0) *waiting = 0;
    scan(first_pixel, first_byte, all_pixels, all_bytes);

    u64 at = first_pixel, bytes = first_byte;
    IN_STRETCH(n, words) {
        if (at >= pixels) break;
        const Token token = token_of(record, size, n);
        const u8 *operand = record + (bytes >> 32) + token.literals * pixel;
        if (token.operand_bytes) sources[(u32)bytes] = source_of(token, little_endian(operand, token.operand_bytes), row);
        pass(token, pixel, at, bytes);
    }
    __syncthreads();

    at = first_pixel, bytes = first_byte;
    IN_STRETCH(n, words) {
        if (at >= pixels) break;
        const Token token = token_of(record, size, n);
        for (int i = 0; i < token.literals; i++) picture[at + i] = little_endian(record + (bytes >> 32) + i * pixel, pixel);
        const int given = (u32)bytes, in_slot = given - 1 - ((given - 1 - token.kind) & 3);
        const int source = token.operand_bytes ? sources[given]
                           : token.kind >= 4   ? source_of(token, 0, row)
                           : in_slot >= 0      ? sources[in_slot]
                                               : ABOVE - 4 * row;
        const Copy copy = {(int)at + token.literals, token.length, source};
        if (copy.length > SHORT_COPY) long_copies[atomicAdd(waiting, 1)] = copy;
        else for (int i = 0; i < copy.length; i++) picture[copy.at + i] = copied(copy, i, parent, key, pixel);
        pass(token, pixel, at, bytes);
    }
    __syncthreads();

    const int team = min(THREADS, 32);
    for (int n = THREAD / team; n < *waiting; n += THREADS / team) {
        const Copy copy = long_copies[n];
        for (int i = THREAD % team; i < copy.length; i += team) picture[copy.at + i] = copied(copy, i, parent, key, pixel);
    }
    __syncthreads();

    // This needs no barrier inside: whatever another thread has left in a cell leads to the same pixel.
    IN_TURN(i, pixels)
        for (Cell cell = peek(picture + i); cell & top_bit<Cell>();) {
            cell = peek(picture + (cell ^ top_bit<Cell>()));
            poke(picture + i, cell);
        }
    __syncthreads();
}

template <class Cell> FN void draw_matches(const Log &log, int lane, int frame, const Target &to, u8 *work) {
    const int size = log.stack.height * log.stack.width, pixel = log.numbers[0], pixels = size / pixel;
    const u32 *links = (const u32 *)log.arrays[0];  // for each picture: its parent, its key, its record's end
    u32 chain[64], number = log.index[lane * log.index_width + frame + 1];
    int steps = 0;
    for (; number && links[3 * number + 2] - links[3 * number - 1] != size; number = links[3 * number]) chain[steps++] = number;

    Cell *picture = (Cell *)work, *parent = picture + pixels;
    const u8 *root = number ? log.data + links[3 * number - 1] : nullptr;
    IN_TURN(i, pixels) picture[i] = root ? little_endian(root + i * pixel, pixel) : 0;
    while (steps--) {
        Cell *spare = parent;
        parent = picture, picture = spare, number = chain[steps];
        const u32 begin = links[3 * number - 1], key = links[3 * number + 1];
        draw_picture(log, log.data + begin, links[3 * number + 2] - begin, parent, log.data + (key ? links[3 * key - 1] : 0),
                     picture, (int *)((Cell *)work + 2 * pixels));
    }
    __syncthreads();
    for (int byte = 0; byte < pixel; byte++)
        IN_TURN(i, pixels) put(to, log.numbers[1] ? byte * pixels + i : i * pixel + byte, picture[i] >> 8 * byte);
}

// `guide` is the key, or the picture itself some rows back. `ones` has room for every residual and one more.
FN void read_code(const u8 *code, int size, int groups, u8 *picture, const u8 *guide, u8 *ones, u8 *modes) {
    const int modes_at = size - (groups + 1) / 2;
    u64 low_at = 0, residual = 0, unary_at, unused;
    IN_STRETCH(g, groups) {
        const int k = ((modes[g] = code[modes_at + g / 2] >> g % 2 * 4 & 15) & 7) - 1;
        if (k >= 0) low_at += 4 * k, residual += GROUP;
    }
    scan(low_at, residual, unary_at, unused);

    // The place of each one of the unary part, modulo 256. A residual's high part is the gap before its one.
    const u8 *unary = code + unary_at;
    const int unary_bytes = modes_at - (int)unary_at;
    u64 one = 0, nothing = 0, all_ones;
    IN_STRETCH(i, unary_bytes) one += __popc(unary[i]);
    scan(one, nothing, all_ones, unused);
    if (THREAD == 0) ones[0] = 255;
    IN_STRETCH(i, unary_bytes) for (u32 bits = unary[i]; bits; bits &= bits - 1) ones[++one] = 8 * i + __ffs(bits) - 1;
    __syncthreads();

    IN_STRETCH(g, groups) {
        const int k = (modes[g] & 7) - 1;
        u8 error = 0;  // under LEFT, the sum of the group's errors so far
        for (int word = 0; word < GROUP / 8; word++) {
            u64 errors = 0;
            if (k >= 0) {
                u64 low = little_endian(code + low_at, k);
                for (int i = 0; i < 8; i++, low >>= k, residual++) {
                    const u8 folded = (u8)(ones[residual + 1] - ones[residual] - 1) << k | (low & ((1 << k) - 1));
                    error = (modes[g] & LEFT ? error : 0) + (folded >> 1 ^ -(folded & 1));
                    errors |= (u64)error << 8 * i;
                }
                low_at += k;
            }
            ((u64 *)picture)[GROUP / 8 * g + word] = errors;
        }
    }
    __syncthreads();

    // Each group needs the ones before it, so a single warp goes through them.
    const int team = min(THREADS, 32);
    if (THREAD < team)
        for (int g = 0; g < groups; g++) {
            for (int i = GROUP * g + THREAD; i < GROUP * (g + 1); i += team)
                picture[i] += modes[g] & LEFT ? picture[GROUP * g - 1] : guide[i];
            __syncwarp();
        }
    __syncthreads();
}

FN void draw_rice(const Log &log, const u8 *record, int length, const Target &to, u8 *work) {
    const int size = log.stack.height * log.stack.width, padded = whole_groups(size), third = size / 3;
    const u32 *bounds = (const u32 *)log.arrays[1] + little_endian(record, 2);
    const u8 *key_code = log.arrays[0] + bounds[0];
    const int colours = key_code[0], above = guide_distance(colours, log.stack.width), margin = whole_groups(above);
    u8 *key = work + margin, *picture = key + padded + GROUP, *ones = picture + padded, *modes = ones + padded + 1;
    IN_TURN(i, margin) work[i] = 0;
    if (THREAD == 0) picture[-1] = 0;
    read_code(key_code + 1, bounds[1] - bounds[0] - 1, padded / GROUP, key, key - above, ones, modes);
    if (length > 2) read_code(record + 2, length - 2, padded / GROUP, picture, key, ones, modes);
    else picture = key;
    if (colours == GREY) IN_TURN(i, size) put(to, i, picture[i]);
    else
        for (int plane = 0; plane < 3; plane++)
            IN_TURN(i, third)
                put(to, colours == PLANES ? plane * third + i : 3 * i + plane,
                    picture[plane * third + i] + (plane == 1 ? 0 : picture[third + i]));
}

enum { NOWHERE = -1, IN_PAGE = -2 };
struct Run { int log, lane, end; };  // IN_PAGE: the host has decoded it, and `end` counts those that it has
struct DecodeJob {
    const Log *logs;
    i64 runs_at, items, sides, depth, obs_bytes, decoded_at, work_bytes;
};

// `job.depth` is that of the deepest stack. Each observation is shared out among that many turns.
FN void decode_frames(u8 *page, const DecodeJob &job, u8 *first_out, u8 *second_out, u8 *work) {
    for (i64 turn = BLOCK; turn < job.items * job.sides * job.depth; turn += BLOCKS) {
        const int slot = turn % job.depth;
        const i64 number = turn / job.depth;
        const Run run = ((const Run *)(page + job.runs_at))[number];
        u8 *observation = (number % job.sides ? second_out : first_out) + number / job.sides * job.obs_bytes;
        if (run.log < 0) {
            const int share = (job.obs_bytes + job.depth - 1) / job.depth, start = slot * share;
            const u8 *decoded = page + job.decoded_at + (run.log == IN_PAGE ? run.end * job.obs_bytes : 0);
            IN_TURN(i, min(share, (int)job.obs_bytes - start))
                observation[start + i] = run.log == IN_PAGE ? decoded[start + i] : 0;
            continue;
        }
        const Log &log = job.logs[run.log];
        const Stack stack = log.stack;
        if (slot >= stack.depth) continue;
        const Target to = {stack, observation, slot};
        const int frame = run.end - stack.depth + slot;
        if (log.codec == TILES) draw_tiles(log, run.lane, frame, to, work);
        else if (log.codec == MATCHES && log.numbers[0] < 4) draw_matches<u32>(log, run.lane, frame, to, work);
        else if (log.codec == MATCHES) draw_matches<u64>(log, run.lane, frame, to, work);
        else {
            const u32 *bounds = log.index + run.lane * log.index_width + frame;
            const u8 *record = log.data + log.lane_starts[run.lane] + bounds[0];
            const int length = bounds[1] - bounds[0];
            if (!length) put_zeros(to);
            else if (log.codec == RICE) draw_rice(log, record, length, to, work);
            else IN_TURN(i, length) put(to, i, record[i]);
        }
        __syncthreads();  // before the working memory is used again
    }
}

KERNEL decode(ARGUMENTS) { decode_frames(page, *(const DecodeJob *)(page + job_at), first_out, second_out, shared_memory); }

// For frames whose working memory does not fit in a block's shared memory.
KERNEL decode_large(ARGUMENTS) {
    const DecodeJob &job = *(const DecodeJob *)(page + job_at);
    decode_frames(page, job, first_out, second_out, scratch + BLOCK * job.work_bytes);
}
