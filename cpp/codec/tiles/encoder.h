// Adding frames to a tile log: from their pixels, or from another log with no pixel drawn.
#pragma once

#include "codec/tiles/dictionary.h"
#include "codec/tiles/format.h"

namespace replaybank::tiles {

// How much of a log's arrays is in use.
struct Usage {
    Index tiles = 1;
    Index blocks = 1;
    bool has_base = false;
};

// Frames of a closed log that are on their way into lane 0 of another.
struct Merge {
    Merge(const Log& source, std::span<const Index> lanes, std::span<const Index> frames);

    const Log& source;
    std::span<const Index> lanes;
    std::span<const Index> frames;
    Index done = 0;
    // For each id of the source, one more than the target's, or 0. So each is looked up only once.
    std::vector<std::uint32_t> tile_ids;
    std::vector<std::uint32_t> block_ids;
    // In the source's ids: its current frame, and the target's last.
    std::vector<std::uint32_t> wanted;
    std::vector<std::uint32_t> shown;
};

class Encoder : public replaybank::Encoder {
public:
    // Call it before the first frame, and whenever one of the log's arrays has been replaced.
    void attach(const Log& log, Usage& usage);

    Index encode(std::span<const NewFrame> frames) override;
    Index nbytes() const override;

    // Gives whether it is finished. If not, the log needs more room.
    bool merge(Merge& merge);

private:
    // The record that is being written.
    struct Record {
        Index lane;
        Index back;  // to its key frame
        Byte* start;
        Index changes = 0;
    };

    bool has_room(Index lane) const;
    Record begin_record(Index lane) const;
    void add_change(Record& record, Index place, Index block) const;
    void end_blank(const Record& record);
    void end_record(Record& record);
    std::span<std::uint32_t> grid(Index lane);

    Entry block_of(const TileIds& ids) const;
    void encode_blocks(const NewFrame& frame, std::span<const std::uint32_t> places, Record& record);
    void encode_frame(const NewFrame& frame);

    Index translated(Merge& merge, Index block);
    void merge_frame(Merge& merge);

    Log log_{};
    Usage* usage_ = nullptr;
    Dictionary tiles_;
    Dictionary blocks_;
    // For each lane: its latest frame, the same as a grid, and the changes since its key frame.
    std::vector<Byte> last_frames_;
    std::vector<std::uint32_t> grids_;
    std::vector<Index> replays_;
    std::vector<std::uint32_t> changed_;  // room for a list of places
};

}  // namespace replaybank::tiles
