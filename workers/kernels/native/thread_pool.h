// Shares a kernel's tasks between the calling thread and a few helpers.
//
// A decode step is hundreds of kernels of some tens of microseconds each, which is about what it
// takes to wake a sleeping thread. So helpers stay awake briefly between kernels, and the caller
// never waits for one that has not taken a task.
#pragma once

#include <cstdint>

namespace sliceway {

// Sets the number of threads, counting the caller. It takes effect once per process.
void StartThreads(int count);

void RunTasks(int count, void (*run)(const void* context, int task), const void* context);

// Calls body(task) for each task in [0, count). `cost` is roughly the vector operations in all.
template <typename Body>
void ParallelFor(int count, int64_t cost, const Body& body) {
  constexpr int64_t kWorthSharing = 4096;
  if (count < 2 || cost < kWorthSharing) {
    for (int task = 0; task < count; ++task) body(task);
    return;
  }
  RunTasks(
      count, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

}  // namespace sliceway
