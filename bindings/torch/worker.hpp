// A thread that waits so that the program need not.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace tutti {

// Runs functions in order. Its thread starts with the first, and ends after the last once the worker is gone.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker(Worker&&) = delete;
  Worker& operator=(const Worker&) = delete;
  Worker& operator=(Worker&&) = delete;

  ~Worker() {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closed = true;
    queue_->changed.notify_all();
  }

  void submit(std::function<void()> task) {
    std::unique_lock lock(queue_->mutex);
    if (queue_->thread == std::thread::id()) {
      std::thread thread([queue = queue_] { serve(*queue); });
      queue_->thread = thread.get_id();
      thread.detach();
    }
    queue_->tasks.push_back(std::move(task));
    queue_->unfinished++;
    lock.unlock();
    queue_->changed.notify_all();
  }

  [[nodiscard]] bool isCurrent() const {
    const std::scoped_lock lock(queue_->mutex);
    return queue_->thread == std::this_thread::get_id();
  }

  [[nodiscard]] bool isIdle(std::chrono::milliseconds within = {}) const {
    std::unique_lock lock(queue_->mutex);
    return queue_->changed.wait_for(lock, within, [&] { return queue_->unfinished == 0; });
  }

  // Returns when all that was submitted has run, and has let go of what it held.
  void drain() const {
    std::unique_lock lock(queue_->mutex);
    queue_->changed.wait(lock, [&] { return queue_->unfinished == 0 || queue_->thread == std::this_thread::get_id(); });
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;
    size_t unfinished = 0;
    bool closed = false;
    std::thread::id thread;
  };

  static void serve(Queue& queue) {
    std::unique_lock lock(queue.mutex);
    while (true) {
      queue.changed.wait(lock, [&] { return queue.closed || !queue.tasks.empty(); });
      if (queue.tasks.empty()) {
        return;
      }
      auto task = std::move(queue.tasks.front());
      queue.tasks.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      queue.unfinished--;
      queue.changed.notify_all();
    }
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

}  // namespace tutti
