// A Python log's arrays at one moment, as the codecs read them.
#pragma once

#include "bindings/arrays.h"
#include "codec/matches/format.h"
#include "codec/rice/frames.h"
#include "codec/tiles/format.h"

namespace replaybank::bindings {

// It keeps each array alive, in a dict by name, since the log may replace its own.
template <class Log>
using View = Owning<Log>;

inline const FrameLog& log_of(nb::handle view) {
    return nb::cast<const FrameLog&>(view);
}

}  // namespace replaybank::bindings
