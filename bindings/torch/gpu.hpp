// A group's calls on GPUs. It knows them only through c10's streams and events, and so needs no CUDA to be built.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "transfer.hpp"
#include "work.hpp"
#include "worker.hpp"

namespace tutti {

inline c10::Stream currentStream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

// A failure holds the streams until this has returned it, so the caller must pass it on.
inline Outcome failureOf(tutti_comm comm) {
  const auto status = tutti_check(comm);
  return Outcome::of(status == TUTTI_REFUSED ? TUTTI_OK : status);  // closing has waited for the calls
}

// Waiting for it holds up the current stream, and the host only if there is a time limit.
class GpuWork final : public Work {
 public:
  GpuWork(const Label& label, Transfer&& transfer, tutti_comm comm, c10::Stream stream)
      : Work(label), transfer_(std::move(transfer)), comm_(comm), stream_(stream) {}

  Outcome await(Seconds limit) override {
    const auto start = Clock::now();
    if (limit != kForever && queued_.wait_for(limit) != std::future_status::ready) {
      return {.status = TUTTI_PENDING};
    }
    if (const auto& outcome = queued_.get(); outcome.status != TUTTI_OK) {
      if (limit != Seconds::zero()) {  // a worker's call has told the program nothing, and nor does is_completed
        failureOf(comm_);
      }
      return outcome;
    }
    if (limit != kForever) {
      for (; !done_.query(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        if (Clock::now() - start >= limit) {
          return {.status = TUTTI_PENDING};
        }
        if (auto outcome = failureOf(comm_); outcome.status != TUTTI_OK) {
          return outcome;
        }
      }
    } else if (const auto current = currentStream(stream_.device()); current != stream_) {
      done_.block(current);
    }
    return failureOf(comm_);
  }

  c10::intrusive_ptr<Future> getFuture() override {
    auto future = newFuture();
    const c10::StreamGuard guard(stream_);  // the future's users wait for the stream on which it is completed
    complete(*future, queued_.get());
    return future;
  }

  // Notes that the call's stream is another than the current one, and has to follow that.
  void fork() {
    ready_.record(currentStream(stream_.device()));
    const c10::impl::VirtualGuardImpl gpu(stream_.device_type());
    for (const auto& tensor : transfer_.tensors()) {
      gpu.recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
    }
  }

  Outcome queue(Seconds limit) {
    Outcome outcome;
    try {
      const c10::StreamGuard guard(stream_);
      ready_.block(stream_);
      const tutti_place place{.on_gpu = 1, .device = stream_.device_index(), .stream = stream_.native_handle()};
      outcome = Outcome::of(transfer_.issue(comm_, place, limit.count(), nullptr));
      if (outcome.status == TUTTI_OK) {
        transfer_.copy();
        done_.record(stream_);
      }
    } catch (const std::exception& error) {
      outcome = Outcome::of(error);
    }
    end(outcome);
    queueing_.set_value(outcome);
    return outcome;
  }

 private:
  Transfer transfer_;
  tutti_comm comm_;
  c10::Stream stream_;
  c10::Event ready_{stream_.device_type()}, done_{stream_.device_type()};
  std::promise<Outcome> queueing_;
  std::shared_future<Outcome> queued_ = queueing_.get_future();
};

// A blocking call goes on the current stream. Other collectives have one stream of their own, and messages have one for
// each route, so that they overlap with computing and a send never stands behind a receive.
class Gpus {
 public:
  explicit Gpus(tutti_comm comm) : comm_(comm) {}

  [[nodiscard]] tutti_comm comm() const { return comm_; }
  [[nodiscard]] bool isUsed() const { return used_; }

  WorkPtr run(const Label& label, Transfer&& transfer, Seconds limit) {
    const auto device = transfer.device();
    routeOf({device.index(), kCollectives, 0}, device);
    auto work = c10::make_intrusive<GpuWork>(label, std::move(transfer), comm_, currentStream(device));
    work->queue(limit).check();
    return work;
  }

  WorkPtr start(const Label& label, Transfer&& transfer, Seconds limit) {
    const auto device = transfer.device();
    const auto messages = transfer.messages();
    const bool lone = messages.size() == 1;
    Key key{device.index(), messages.empty() ? kCollectives : kBatches, 0};
    if (lone) {
      key = keyOf(device, messages[0]);
    } else {
      for (const auto& message : messages) {  // it must not overtake one that a worker has yet to queue
        if (const auto earlier = findRoute(keyOf(device, message))) {
          earlier->worker.drain();
        }
      }
    }
    const auto route = routeOf(key, device);
    auto work = c10::make_intrusive<GpuWork>(label, std::move(transfer), comm_, route->stream);
    work->fork();
    if (!lone || (route->open && route->waiting == 0)) {
      work->queue(limit).check();
      return work;
    }
    route->waiting++;  // a route's first message is queued only when the peer has come
    route->worker.submit([work, route, limit] {
      tutti_private_background();
      work->queue(limit);
      route->open = true;
      route->waiting--;
    });
    return work;
  }

  // Waits on the host for the streams that carry collectives.
  void synchronize() {
    for (const auto& [key, route] : routes()) {
      if (std::get<1>(key) == kCollectives) {
        const auto current = currentStream(route->stream.device());
        for (; !current.query() || !route->stream.query(); std::this_thread::yield()) {
          failureOf(comm_).check();
        }
      }
    }
  }

  // Waits until the lone sends, or the lone receives, have been queued or have failed.
  void drain(bool sends) {
    for (const auto& [key, route] : routes()) {
      if ((std::get<2>(key) != 0) == sends) {
        route->worker.drain();
      }
    }
  }

 private:
  static constexpr int64_t kCollectives = INT64_MIN, kBatches = INT64_MIN + 1;
  using Key = std::tuple<c10::DeviceIndex, int64_t, int>;  // the GPU, the peer or one of the above, whether it sends

  struct Route {
    explicit Route(c10::Device device)
        : stream(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true)) {}

    c10::Stream stream;
    std::atomic<bool> open = false;
    std::atomic<int> waiting = 0;
    Worker worker;
  };

  static Key keyOf(c10::Device device, const tutti_message& lone) { return {device.index(), lone.peer, lone.is_send}; }

  std::shared_ptr<Route> findRoute(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = routes_.find(key);
    return found == routes_.end() ? nullptr : found->second;
  }

  std::shared_ptr<Route> routeOf(const Key& key, c10::Device device) {
    const std::scoped_lock lock(mutex_);
    auto& route = routes_[key];
    if (!route) {
      route = std::make_shared<Route>(device);
      used_ = true;
    }
    return route;
  }

  std::map<Key, std::shared_ptr<Route>> routes() {
    const std::scoped_lock lock(mutex_);
    return routes_;
  }

  tutti_comm comm_;
  std::atomic<bool> used_ = false;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Route>> routes_;
};

}  // namespace tutti
