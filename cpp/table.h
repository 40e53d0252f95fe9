// The columns of a ring: what is kept with each transition besides its observations.
#pragma once

#include "storage/packing.h"

namespace replaybank {

// Some rows of a column: `count` from slot `first` on, round the ring, or else those in `slots`.
struct Rows {
    Index first;
    Index count;
    const Index* slots = nullptr;
};

// Transition `n` has the slot `n % capacity`. A block of slots is allocated when it is first written, and is
// zeros until then. It has the narrowest packing that holds its values.
class Column {
public:
    struct Memory {
        Byte* bytes = nullptr;
        std::shared_ptr<void> owner;
    };

    struct Block {
        Memory memory;
        Index packer = 0;  // in `packers()`
        Index used = 0;    // the rows after these are zeros
    };

    // A block has `1 << shift` slots, and the last may have fewer.
    Column(Index capacity, NumberType type, Index width, Index shift, Index packings);
    Column(const Column&) = delete;
    Column& operator=(const Column&) = delete;
    virtual ~Column() = default;

    Index capacity() const { return capacity_; }
    Index width() const { return width_; }
    NumberType type() const { return type_; }
    Index row_size() const { return packers_.back().row_size; }
    Index block_rows() const { return Index{1} << shift_; }
    Index rows_of(Index block) const;
    std::span<const Packer> packers() const { return packers_; }
    std::span<const Block> blocks() const { return blocks_; }

    bool has_room(const Rows& rows, const Byte* values) const;
    void write(const Rows& rows, const Byte* values);  // There must be room.
    void take(std::span<const Index> slots, Byte* values) const;

    // These allocate, and change no value.
    void make_room(const Rows& rows, const Byte* values);
    void grow(Index capacity);
    // The ring is about to write this slot. The blocks that it has left behind may have become narrower.
    void move_on(Index slot);

    void set_block(Index number, Block block);

protected:
    // Zeros.
    virtual Memory allocate(const Packer& packer, Index rows) const = 0;

private:
    template <class Visit>
    bool all_runs(const Rows& rows, const Visit& visit) const;
    template <class Visit>
    bool all_pieces(const Block& block, const Visit& visit) const;

    const Block* find(Index number) const;
    bool holds(Index packer, const Block& block) const;
    Block repacked(const Block& block, Index packer, Index rows) const;

    Index capacity_;
    NumberType type_;
    Index width_;
    Index shift_;
    std::vector<Packer> packers_;
    std::vector<Block> blocks_;
    Index current_ = NONE;  // the block in which the last add began
};

}  // namespace replaybank
