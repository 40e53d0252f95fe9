// Python's `Steps`, which is a named tuple.
#pragma once

#include "bytes.h"

namespace replaybank::bindings {

enum StepsMember : Byte { STREAMS, SIDES, COLUMNS, FLAGS, WAITING, CUTS, PRIORITIES, RECORDED };

}  // namespace replaybank::bindings
