#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace replaybank {
namespace {

// Waking a thread takes about this long, so a wait that is likely to be shorter is spent awake.
constexpr std::chrono::microseconds WAKING_TIME{50};

struct Job {
    const std::function<void(Index)>& work;
    Index parts;
    Index free_places;  // for threads of the pool
    std::atomic<Index> next_part = 0;
    std::atomic<Index> helpers = 0;  // that are working on it
    std::exception_ptr error = nullptr;
};

class Pool {
public:
    void run(Job& job) {
        std::unique_lock lock(mutex_);
        start_threads(job.free_places);
        jobs_.push_back(&job);
        const Index wanted = job.free_places;
        lock.unlock();
        for (Index woken = 0; woken < wanted; ++woken) {
            has_job_.notify_one();
        }
        work_on(job);
        lock.lock();
        std::erase(jobs_, &job);
        lock.unlock();
        wait_for_helpers(job);
    }

private:
    // Each is in the middle of its last part.
    void wait_for_helpers(const Job& job) {
        const auto deadline = std::chrono::steady_clock::now() + WAKING_TIME;
        while (job.helpers > 0) {
            if (std::chrono::steady_clock::now() > deadline) {
                std::unique_lock lock(mutex_);
                helper_left_.wait(lock, [&] { return job.helpers == 0; });
            }
        }
    }

    void start_threads(Index wanted) {
        while (threads_ < wanted) {
            try {
                std::thread([this] { serve(); }).detach();
            } catch (const std::system_error&) {
                return;  // The system has no more threads, so the caller does more of the work.
            }
            ++threads_;
        }
    }

    void work_on(Job& job) {
        try {
            for (Index part = job.next_part++; part < job.parts; part = job.next_part++) {
                job.work(part);
            }
        } catch (...) {
            const std::lock_guard lock(mutex_);
            job.error = std::current_exception();
            job.next_part = job.parts;
        }
    }

    [[noreturn]] void serve() {
        std::unique_lock lock(mutex_);
        while (true) {
            has_job_.wait(lock, [&] { return !jobs_.empty(); });
            Job& job = *jobs_.front();
            ++job.helpers;
            if (--job.free_places == 0) {
                jobs_.erase(jobs_.begin());
            }
            lock.unlock();
            work_on(job);
            lock.lock();
            --job.helpers;
            helper_left_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable has_job_;
    std::condition_variable helper_left_;
    std::vector<Job*> jobs_;
    Index threads_ = 0;
};

// A pool is never freed: its threads outlive everything else, and a forked child has its parent's in any
// state.
std::atomic<Pool*> current_pool = nullptr;

Pool& pool() {
    Pool* found = current_pool;
    if (found != nullptr) {
        return *found;
    }
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
#endif
    auto made = std::make_unique<Pool>();
    return current_pool.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

}  // namespace

void share(Index parts, Index threads, const std::function<void(Index)>& work) {
    const Index helpers = std::min(threads, parts) - 1;
    if (helpers < 1) {
        for (Index part = 0; part < parts; ++part) {
            work(part);
        }
        return;
    }
    Job job{.work = work, .parts = parts, .free_places = helpers};
    pool().run(job);
    if (job.error) {
        std::rethrow_exception(job.error);
    }
}

}  // namespace replaybank
