// Finding the new frames in a step of a vector, and writing them as Rice codes. A block takes one environment.
struct Step {
    i64 env;
    const u8 *sides[2];  // its observation and its next one
    i64 new_frames[2];   // the last so many of each
    i64 first_note, has_key;
};
struct StepJob {
    Stack stack;
    u8 *latest;  // each environment's last observation
    u8 *keys;    // and the picture of its key frame
    i64 steps_at, count, obs_bytes, colours, work_bytes;
    u64 used;  // of the output, by the codes so far
};

// For each step, bit 0: the observation is not the environment's last; bit 1: nor is it that with one new frame.
// Bits 2 and 3 say the same of the next observation and the observation.
KERNEL compare(ARGUMENTS) {
    const StepJob &job = *(const StepJob *)(page + job_at);
    const int size = job.obs_bytes, shift = job.stack.unit * max((int)job.stack.item, 1), span = shift * job.stack.depth;
    for (int number = BLOCK; number < job.count; number += BLOCKS) {
        const Step &step = ((const Step *)(page + job.steps_at))[number];
        u64 found = 0;  // sixteen bits for each answer, so that the threads' can be added up
        for (int side = 0; side < 2; side++) {
            const u8 *before = side ? step.sides[0] : job.latest + step.env * size, *after = step.sides[side];
            IN_TURN(i, size) {
                found |= (u64)(before[i] != after[i]) << 32 * side;
                if (i % span + shift < span) found |= (u64)(before[i + shift] != after[i]) << (32 * side + 16);
            }
        }
        found = block_sum(found);
        if (THREAD == 0) {
            int bits = 0;
            for (int bit = 0; bit < 4; bit++) bits |= ((found >> 16 * bit & 0xFFFF) != 0) << bit;
            first_out[number] = bits;
        }
    }
}

enum { BLANK, GUIDED, NEW_KEY, MISFIT };
enum { HEADER = 4 };  // bytes before each code, of which the host fills in the last one or two
struct Note { i64 kind, at, length; };

// Floats rise with the bytes that they stand for, so a byte is found by bisection. Gives -1 if there is none.
template <class Float, class Bits> FN int byte_for(const u8 *values, const u8 *observation, int place) {
    int byte = 0;
    for (int step = 128; step; step /= 2)
        if (((const Float *)values)[byte + step] <= ((const Float *)observation)[place]) byte += step;
    return ((const Bits *)values)[byte] == ((const Bits *)observation)[place] ? byte : -1;
}

FN int stored_byte(const Stack &stack, const u8 *observation, int slot, int at) {
    const int place = place_in_stack(stack, slot, at);
    if (!stack.item) return observation[place];
    return stack.item == 4 ? byte_for<float, u32>(stack.values, observation, place)
                           : byte_for<double, u64>(stack.values, observation, place);
}

FN u8 folded_error(u8 actual, u8 guess) {
    const u8 error = actual - guess;
    return error << 1 ^ (error & 128 ? 255 : 0);
}

// A group's mode under one prediction, and from bit 4 up the bits that it then takes. That is at most ten a byte.
FN int plan_group(const u8 *group, const u8 *guide) {
    int sum = 0, k = 0, high = 0;
    for (int i = 0; i < GROUP; i++) sum += folded_error(group[i], guide[i]);
    if (!sum) return 0;
    while (k < 6 && sum + GROUP / 2 > 66 << k) k++;
    for (int i = 0; i < GROUP; i++) high += folded_error(group[i], guide[i]) >> k;
    return (GROUP * (k + 1) + high) << 4 | (k + 1);
}

FN int low_bits(int plan) { return GROUP * max((plan & 7) - 1, 0); }

FN void put_bits(u32 *code, u32 at, u64 bits) {
    bits <<= at % 32;
    if ((u32)bits) atomicOr(code + at / 32, (u32)bits);
    if (bits >> 32) atomicOr(code + at / 32 + 1, (u32)(bits >> 32));
}

// Writes the frame's note, and gives its kind.
FN int encode_frame(StepJob &job, const u8 *observation, int slot, u8 *own_key, bool has_key, u8 *codes, Note *note,
                    u8 *work) {
    const Stack stack = job.stack;
    const int size = stack.height * stack.width, padded = whole_groups(size), groups = padded / GROUP, third = size / 3;
    const int colours = job.colours, above = guide_distance(colours, stack.width), margin = whole_groups(above);
    u64 *code_at = (u64 *)work;
    u8 *picture = work + 16 + margin, *key = picture + padded;
    int *plans = (int *)(key + padded);  // as a key, and then guided by the key
    u32 *code = (u32 *)(plans + 2 * groups);

    u64 seen = 0;  // 1 for a byte that is not zero, and 1 << 32 for a float that is no byte
    IN_TURN(i, margin) picture[-1 - i] = 0;
    IN_TURN(i, padded) {
        int byte = 0;
        if (i < size) {
            const int plane = colours == GREY ? 1 : i / third, at = colours == PIXELS ? 3 * (i % third) + plane : i;
            byte = stored_byte(stack, observation, slot, at);
            seen |= byte < 0 ? 1ull << 32 : byte > 0;
            if (plane != 1) byte -= stored_byte(stack, observation, slot, at + (1 - plane) * (colours == PIXELS ? 1 : third));
        }
        picture[i] = byte;
    }
    IN_TURN(i, padded / 4) ((u32 *)key)[i] = has_key ? ((const u32 *)own_key)[i] : 0;
    seen = block_sum(seen);
    if (seen >> 32 || !seen) {
        if (THREAD == 0) *note = {seen ? MISFIT : BLANK, 0, 0};
        return BLANK;
    }

    u64 alone = 0, guided = 0, all_alone, all_guided;
    IN_STRETCH(g, groups) {
        const u8 *group = picture + GROUP * g;
        const int left = plan_group(group, group - 1) | LEFT;
        const int up = plan_group(group, group - above), by_key = plan_group(group, key + GROUP * g);
        plans[g] = left >> 4 < up >> 4 ? left : up, plans[groups + g] = left >> 4 < by_key >> 4 ? left : by_key;
        alone += (plans[g] >> 4) + 4, guided += (plans[groups + g] >> 4) + 4;
    }
    scan(alone, guided, all_alone, all_guided);
    const bool is_key = !has_key || 100 * all_guided >= 85 * all_alone;  // as on the host

    const int *chosen = is_key ? plans : plans + groups;
    u64 low_at = 0, unary_at = 0, all_low, all_unary;
    IN_STRETCH(g, groups) low_at += low_bits(chosen[g]), unary_at += (chosen[g] >> 4) - low_bits(chosen[g]);
    scan(low_at, unary_at, all_low, all_unary);
    const int modes_at = (all_low + all_unary + 7) / 8, length = modes_at + (groups + 1) / 2, words = (length + 3) / 4;
    IN_TURN(i, words) code[i] = 0;
    if (THREAD == 0) {
        *code_at = atomicAdd(&job.used, (u64)(HEADER + 4 * words)) + HEADER;
        *note = {is_key ? NEW_KEY : GUIDED, (i64)*code_at, length};
    }
    __syncthreads();

    unary_at += all_low;
    IN_STRETCH(g, groups) {
        const int k = (chosen[g] & 7) - 1;
        const u8 *group = picture + GROUP * g;
        const u8 *guide = chosen[g] & LEFT ? group - 1 : is_key ? group - above : key + GROUP * g;
        for (int i = 0; i < GROUP && k >= 0; i++, low_at += k) {
            const u8 folded = folded_error(group[i], guide[i]);
            put_bits(code, low_at, folded & ((1 << k) - 1));
            unary_at += folded >> k;
            put_bits(code, unary_at++, 1);
        }
        put_bits(code, 8 * modes_at + 4 * g, chosen[g] & 15);
    }
    __syncthreads();
    IN_TURN(i, words) ((u32 *)(codes + *code_at))[i] = code[i];
    if (is_key) IN_TURN(i, padded / 4) ((u32 *)own_key)[i] = ((const u32 *)picture)[i];
    return is_key ? NEW_KEY : GUIDED;
}

FN void encode_steps(u8 *page, StepJob &job, Note *notes, u8 *codes, u8 *work) {
    const i64 key_size = whole_groups(job.stack.height * job.stack.width);
    for (int number = BLOCK; number < job.count; number += BLOCKS) {
        const Step &step = ((const Step *)(page + job.steps_at))[number];
        Note *note = notes + step.first_note;
        bool has_key = step.has_key;
        for (int side = 0; side < 2; side++)
            for (int slot = job.stack.depth - step.new_frames[side]; slot < job.stack.depth; slot++) {
                u8 *key = job.keys + step.env * key_size;
                has_key |= encode_frame(job, step.sides[side], slot, key, has_key, codes, note++, work) == NEW_KEY;
                __syncthreads();  // before the working memory is used again
            }
        IN_TURN(i, (int)job.obs_bytes) job.latest[step.env * job.obs_bytes + i] = step.sides[1][i];
    }
}

KERNEL encode(ARGUMENTS) { encode_steps(page, *(StepJob *)(page + job_at), (Note *)first_out, second_out, shared_memory); }

KERNEL encode_large(ARGUMENTS) {
    StepJob &job = *(StepJob *)(page + job_at);
    encode_steps(page, job, (Note *)first_out, second_out, scratch + BLOCK * job.work_bytes);
}
