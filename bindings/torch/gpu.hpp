// A group's calls on GPUs. It knows them only through c10's streams and events, and so needs no CUDA to be built.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <climits>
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
// each peer and direction, so that they overlap with computing and a send never stands behind a receive.
//
// The first message for a peer can be queued only once that has made some call. If it is late, a worker queues that
// message and the next ones, in the program's order. A worker is the last resort: it cannot queue a send while CUDA loads
// a kernel for the program, and the loading waits for every receive, even for the answer to that send.
class Gpus {
 public:
  explicit Gpus(tutti_comm comm) : comm_(comm) {}

  [[nodiscard]] tutti_comm comm() const { return comm_; }
  [[nodiscard]] bool isUsed() const { return used_; }

  WorkPtr run(const Label& label, Transfer&& transfer, Seconds limit) {
    const auto device = transfer.device();
    streamOf(device, kCollectives);
    auto work = c10::make_intrusive<GpuWork>(label, std::move(transfer), comm_, currentStream(device));
    work->queue(limit).check();
    return work;
  }

  WorkPtr start(const Label& label, Transfer&& transfer, Seconds limit) {
    const auto device = transfer.device();
    const auto messages = transfer.messages();
    const auto peer = messages.size() == 1 ? peerOf(messages[0].peer) : nullptr;
    const bool sends = peer && messages[0].is_send != 0, connected = !peer || peer->connected;
    const auto stream =
        peer ? streamOf(device, messages[0].peer, sends) : streamOf(device, messages.empty() ? kCollectives : kBatches);
    if (connected) {
      for (const auto& message : messages) {  // it must not overtake one that a worker has yet to queue
        peerOf(message.peer)->worker.drain();
      }
    }
    auto work = c10::make_intrusive<GpuWork>(label, std::move(transfer), comm_, stream);
    work->fork();
    if (connected) {
      work->queue(limit).check();
      return work;
    }
    const bool first = peer->worker.isIdle();
    peer->hasSends = peer->hasSends || sends;
    peer->worker.submit([work, peer, limit] {
      tutti_private_background();
      work->queue(limit);
      peer->connected = true;
    });
    if (first) {
      std::ignore = peer->worker.isIdle(kPatience);
    }
    return work;
  }

  // Waits on the host for the streams that carry collectives.
  void synchronize() {
    for (const auto& [key, stream] : copyOf(streams_)) {
      if (std::get<1>(key) == kCollectives) {
        const auto current = currentStream(stream.device());
        for (; !current.query() || !stream.query(); std::this_thread::yield()) {
          failureOf(comm_).check();
        }
      }
    }
  }

  // Waits until the workers that have sends, or the others, have queued their messages or have failed.
  void drain(bool sends) {
    for (const auto& [rank, peer] : copyOf(peers_)) {
      if (peer->hasSends == sends) {
        peer->worker.drain();
      }
    }
  }

 private:
  static constexpr int kCollectives = INT_MIN, kBatches = INT_MIN + 1;
  static constexpr std::chrono::seconds kPatience{1};  // until a peer counts as late

  struct Peer {
    std::atomic<bool> connected = false, hasSends = false;
    Worker worker;
  };

  // The route is a peer, or one of the two above.
  c10::Stream streamOf(c10::Device device, int route, bool sends = false) {
    const std::scoped_lock lock(mutex_);
    const std::tuple key{device.index(), route, sends};
    if (!streams_.contains(key)) {
      streams_.emplace(key, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true));
      used_ = true;
    }
    return streams_.at(key);
  }

  std::shared_ptr<Peer> peerOf(int rank) {
    const std::scoped_lock lock(mutex_);
    auto& peer = peers_[rank];
    if (!peer) {
      peer = std::make_shared<Peer>();
    }
    return peer;
  }

  template <typename Map>
  Map copyOf(const Map& map) {
    const std::scoped_lock lock(mutex_);
    return map;
  }

  tutti_comm comm_;
  std::atomic<bool> used_ = false;
  std::mutex mutex_;
  std::map<std::tuple<c10::DeviceIndex, int, bool>, c10::Stream> streams_;
  std::map<int, std::shared_ptr<Peer>> peers_;
};

}  // namespace tutti
