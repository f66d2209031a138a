// The handles that calls return.
#pragma once

#include <ATen/record_function.h>
#include <torch/version.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "outcome.hpp"

namespace tutti {

using Future = c10::ivalue::Future;
using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

constexpr Seconds kForever{-1};

// How a call appears in the profiler, and what its result is.
struct Label {
  c10d::OpType type = c10d::OpType::COALESCED;
  const char* title = nullptr;
  at::TensorList inputs, outputs;
};

// A call. Used by itself, it is one that has nothing left to do.
class Work : public c10d::Work {
 public:
  explicit Work(const Label& label) : Work(label, label.title != nullptr && at::hasCallbacks()) {}

  // Returns TUTTI_PENDING if the call has not finished within that time.
  virtual Outcome await(Seconds /*limit*/) { return {}; }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) final {
    const auto outcome = await(timeout > kNoTimeout ? timeout : kForever);
    if (outcome.status == TUTTI_PENDING) {
      const auto message = c10::str("tutti: the call has not finished after ", Seconds(timeout).count(), "s");
      Outcome{.status = TUTTI_TIMED_OUT, .message = message}.raise();
    }
    outcome.check();
    c10d::Work::synchronize();
    return true;
  }

  bool isCompleted() final { return await(Seconds::zero()).isFinal(); }
  void synchronize() final { wait(); }
  void blockCurrentStream() final { wait(); }

  std::vector<at::Tensor> result() final {
    wait();
    return outputs();
  }

  c10::intrusive_ptr<Future> getFuture() override {
    auto future = newFuture();
    complete(*future, {});
    return future;
  }

  [[nodiscard]] std::vector<at::Tensor> outputs() const { return {outputs_.begin(), outputs_.end()}; }

  // Ends the profiler's event. It is for a call's owner to do, once.
  void end(const Outcome& outcome) { finish(outcome.plainException()); }

 protected:
  [[nodiscard]] c10::intrusive_ptr<Future> newFuture() const {
    std::vector<c10::Device> gpus;
    for (const auto& tensor : outputs_) {
      if (tensor.is_cuda()) {
        gpus.push_back(tensor.device());
      }
    }
    return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(gpus));
  }

  void complete(Future& future, const Outcome& outcome) const {
    if (outcome.status == TUTTI_OK) {
      future.markCompleted(outputs());
    } else {
      future.setError(outcome.plainException());
    }
  }

  template <typename Derived>
  static c10::intrusive_ptr<Derived> share(Derived* self) {
    return c10::intrusive_ptr<Derived>::reclaim_copy(self);
  }

 private:
  Work(const Label& label, bool profiled)
      : c10d::Work(-1, label.type, profiled ? label.title : nullptr, profiled ? std::optional(label.inputs.vec()) : std::nullopt),
        outputs_(label.outputs.begin(), label.outputs.end()) {}

  c10::SmallVector<at::Tensor, 2> outputs_;
};

using WorkPtr = c10::intrusive_ptr<Work>;

inline WorkPtr finished(const Label& label) {
  auto work = c10::make_intrusive<Work>(label);
  work->end({});
  return work;
}

// Several calls.
class Works final : public Work {
 public:
  Works(const Label& label, std::vector<WorkPtr> parts) : Work(label), parts_(std::move(parts)) {}

  Outcome await(Seconds limit) override {
    const auto start = Clock::now();
    for (const auto& part : parts_) {
      auto outcome = part->await(limit == kForever ? limit : std::max(Seconds::zero(), limit - Seconds(Clock::now() - start)));
      if (outcome.status != TUTTI_OK) {
        return outcome;
      }
    }
    return {};
  }

  [[nodiscard]] bool isSuccess() const override { return !exception(); }

  [[nodiscard]] std::exception_ptr exception() const override {
    for (const auto& part : parts_) {
      if (auto failure = part->exception()) {
        return failure;
      }
    }
    return nullptr;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    auto all = newFuture();
    auto left = std::make_shared<std::atomic<size_t>>(parts_.size());
    for (const auto& part : parts_) {
      part->getFuture()->addCallback([self = share(this), all, left](Future& /*done*/) {
        if (--*left == 0) {
          self->complete(*all, self->await(kForever));  // on a GPU, the current stream then follows all parts
        }
      });
    }
    return all;
  }

 private:
  std::vector<WorkPtr> parts_;  // not empty
};

}  // namespace tutti
