#include "table.h"

#include <algorithm>

namespace replaybank {
namespace {

constexpr Index PIECE_BYTES = 4096;
constexpr Index SHORT_ROW = 32;  // bytes: such rows are gathered first, and then unpacked together

}  // namespace

Column::Column(Index capacity, NumberType type, Index width, Index shift, Index packings)
    : capacity_(capacity),
      type_(type),
      width_(width),
      shift_(shift),
      packers_(packers_for(type, width, packings)) {}

Index Column::rows_of(Index block) const {
    return std::min(block_rows(), capacity_ - (block << shift_));
}

const Column::Block* Column::find(Index number) const {
    return number < std::ssize(blocks_) && blocks_[number].memory.bytes != nullptr ? &blocks_[number]
                                                                                   : nullptr;
}

// Calls `visit(block, row in the block, rows, offset in the values)` until it gives false.
template <class Visit>
bool Column::all_runs(const Rows& rows, const Visit& visit) const {
    Index slot = rows.first;
    for (Index done = 0; done < rows.count;) {
        slot = rows.slots != nullptr ? rows.slots[done] : slot < capacity_ ? slot : 0;
        const Index number = slot >> shift_;
        const Index row = slot & (block_rows() - 1);
        const Index length = rows.slots != nullptr ? 1 : std::min(rows.count - done, rows_of(number) - row);
        if (!visit(number, row, length, done * row_size())) {
            return false;
        }
        done += length;
        slot += length;
    }
    return true;
}

// Calls `visit(values, first row, rows)` for the used rows until it gives false.
template <class Visit>
bool Column::all_pieces(const Block& block, const Visit& visit) const {
    const Packer& packer = packers_[block.packer];
    const Index most = divide_up(PIECE_BYTES, std::max<Index>(row_size(), 1));
    const Scratch<Byte> values(most * row_size());
    for (Index row = 0; row < block.used; row += most) {
        const Index rows = std::min(most, block.used - row);
        packer.unpack(block.memory.bytes + row * packer.row_size, rows, width_, values.data());
        if (!visit(values.data(), row, rows)) {
            return false;
        }
    }
    return true;
}

bool Column::holds(Index packer, const Block& block) const {
    return all_pieces(block, [&](const Byte* values, Index /*row*/, Index rows) {
        return packers_[packer].fits(values, rows, width_);
    });
}

Column::Block Column::repacked(const Block& block, Index packer, Index rows) const {
    const Packer& to = packers_[packer];
    Block result{allocate(to, rows), packer, block.used};
    all_pieces(block, [&](const Byte* values, Index row, Index count) {
        to.pack(values, count, width_, result.memory.bytes + row * to.row_size);
        return true;
    });
    return result;
}

void Column::set_block(Index number, Block block) {
    blocks_.resize(std::max(number + 1, std::ssize(blocks_)));
    blocks_[number] = std::move(block);
}

bool Column::has_room(const Rows& rows, const Byte* values) const {
    return all_runs(rows, [&](Index number, Index /*row*/, Index count, Index offset) {
        const Block* block = find(number);
        return block != nullptr && packers_[block->packer].fits(values + offset, count, width_);
    });
}

void Column::make_room(const Rows& rows, const Byte* values) {
    const auto was_wide = [&](Index number, Index /*row*/, Index count, Index offset) {
        const Block absent;
        const Block* found = find(number);
        const Block& block = found != nullptr ? *found : absent;
        if (found != nullptr && packers_[block.packer].fits(values + offset, count, width_)) {
            return true;
        }
        Index packer = block.packer;
        while (!packers_[packer].fits(values + offset, count, width_) || !holds(packer, block)) {
            ++packer;
        }
        set_block(number, repacked(block, packer, rows_of(number)));
        return found == nullptr;
    };
    // A wider packing may not hold what a narrower one did, so the rows before are looked at again.
    for (bool is_done = false; !is_done;) {
        is_done = true;
        all_runs(rows, [&](auto... run) {
            is_done = was_wide(run...) && is_done;
            return true;
        });
    }
}

void Column::write(const Rows& rows, const Byte* values) {
    all_runs(rows, [&](Index number, Index row, Index count, Index offset) {
        Block& block = blocks_[number];
        const Packer& packer = packers_[block.packer];
        packer.pack(values + offset, count, width_, block.memory.bytes + row * packer.row_size);
        block.used = std::max(block.used, row + count);
        return true;
    });
}

void Column::take(std::span<const Index> slots, Byte* values) const {
    const Index size = row_size();
    const Index mask = block_rows() - 1;
    Byte gathered[PIECE_BYTES];
    for (Index done = 0; done < std::ssize(slots);) {
        const Block* first = find(slots[done] >> shift_);
        Byte* out = values + done * size;
        if (first == nullptr) {
            clear_bytes(out, size);
            ++done;
            continue;
        }
        const Packer& packer = packers_[first->packer];
        const Index packed = packer.row_size;
        if (packed > SHORT_ROW) {
            packer.unpack(first->memory.bytes + (slots[done++] & mask) * packed, 1, width_, out);
            continue;
        }
        const auto gather = [&](Index row_bytes) __attribute__((always_inline)) {
            const Index most = std::min(std::ssize(slots) - done, PIECE_BYTES / SHORT_ROW);
            for (Index row = 0; row < most; ++row) {
                const Index slot = slots[done + row];
                const Block* block = find(slot >> shift_);
                if (block == nullptr || block->packer != first->packer) {
                    return row;
                }
                copy_row(gathered + row * row_bytes, block->memory.bytes + (slot & mask) * row_bytes,
                         row_bytes);
            }
            return most;
        };
        const Index rows = packed == 1 ? gather(1) : packed == 4 ? gather(4) : gather(packed);
        packer.unpack(gathered, rows, width_, out);
        done += rows;
    }
}

void Column::grow(Index capacity) {
    const Index last = (capacity_ - 1) >> shift_;
    const Index rows = std::min(block_rows(), capacity - (last << shift_));
    if (const Block* block = find(last); block != nullptr && rows > rows_of(last)) {
        set_block(last, repacked(*block, block->packer, rows));
    }
    capacity_ = std::max(capacity, capacity_);
}

void Column::move_on(Index slot) {
    const Index target = slot >> shift_;
    current_ = current_ == NONE ? target : current_;
    for (; current_ != target; current_ = (current_ + 1) % divide_up(capacity_, block_rows())) {
        const Block* block = find(current_);
        for (Index packer = 0; block != nullptr && packer < block->packer; ++packer) {
            if (holds(packer, *block)) {
                set_block(current_, repacked(*block, packer, rows_of(current_)));
                break;
            }
        }
    }
}

}  // namespace replaybank
