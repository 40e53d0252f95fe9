// The codec for frames that do not compress: each record is the frame itself.
#pragma once

#include "codec/request.h"

namespace replaybank::raw {

class Encoder : public replaybank::Encoder {
public:
    Index encode(std::span<const NewFrame> frames) override {
        Index done = 0;
        for (const NewFrame& frame : frames) {
            const Index size = log.frame_size();
            if (counts[frame.lane] + 1 >= log.index_width || !space->has(size)) {
                break;
            }
            log.enter(frame.lane, space->put({frame.pixels, frame.pixels + size}), size, counts);
            ++done;
        }
        return done;
    }

    RecordLog log{};
    FreeSpace* space = nullptr;
};

inline void decode(const Request& request) {
    for (Index turn = 0; turn < std::ssize(request.order); ++turn) {
        for_each_frame<RecordLog>(request, Codec::raw, turn, [](const RecordLog& log, WantedFrame wanted) {
            copy_bytes(wanted.target, log.record(wanted.lane, wanted.frame).data(), log.frame_size());
        });
    }
}

}  // namespace replaybank::raw
