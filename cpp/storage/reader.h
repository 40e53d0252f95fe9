// Decoding a batch of observations from many logs at once, on one thread or several.
#pragma once

#include "codec/zstd.h"
#include "storage/layout.h"

namespace replaybank {

// It reads the frames that its logs had when it was made, and needs no lock.
class Reader {
public:
    // A batch is split only where each thread then has the work of copying so many bytes.
    explicit Reader(Index bytes_per_thread) : bytes_per_thread_(bytes_per_thread) {}

    // With no layout, the log's frames are given as they are.
    void add_log(const FrameLog& log, const Layout* layout);

    // Whether every run lies within a log and its index, and is `size` bytes long.
    bool holds(std::span<const Run> runs, Index size) const;

private:
    friend class Decoding;

    // Two lists of all the logs. Each has a stand-in for those that belong to the other.
    std::vector<const FrameLog*> unscaled_logs_;
    std::vector<const FrameLog*> scaled_logs_;
    std::vector<std::optional<Layout>> layouts_;  // where a stack is not its observation
    std::vector<Codec> codecs_;
    Index largest_frame_ = 0;
    Index slowness_ = 1;     // of its slowest codec
    Index scaled_size_ = 0;  // of a stack with a scale, if there is one
    bool has_layouts_ = false;
    Index bytes_per_thread_;
};

// One batch. Call `decode`, then have the groups of `packed` finished, and then call `finish`.
class Decoding {
public:
    // The request's `logs` and `largest_frame` are filled in here.
    Decoding(const Reader& reader, const Request& request, Index threads);

    void decode();
    void finish();

    // Whether `finish` has anything to do.
    bool is_unfinished() const { return packed.groups() > 0 || reader_.has_layouts_; }
    Index threads() const { return threads_; }

    zstd::Batch packed;

private:
    std::span<const Index> part(Index number) const;
    void decode_part(std::span<const Index> items) const;
    void join_part(std::span<const Index> items) const;

    const Reader& reader_;
    Request unscaled_;
    Request scaled_;  // into memory of its own, since such stacks are smaller
    Scratch<Byte> scaled_stacks_;
    Index threads_;
    Index parts_;
};

}  // namespace replaybank
