// One pool of threads for the whole process. It is made on first use, and again after a fork.
#pragma once

#include <functional>

#include "bytes.h"

namespace replaybank {

// Call `work` on each part from 0 to `parts`, on the caller's thread and up to `threads - 1` others.
// The caller never waits for a thread to wake: it does any part that none has begun.
void share(Index parts, Index threads, const std::function<void(Index)>& work);

}  // namespace replaybank
