// A group's calls on host memory.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "backward.hpp"
#include "transfer.hpp"
#include "work.hpp"
#include "worker.hpp"

namespace tutti {

class Host;

class HostWork final : public Work {
 public:
  HostWork(const Label& label, Transfer&& transfer, std::shared_ptr<Host> host)
      : Work(label), transfer_(std::move(transfer)), host_(std::move(host)) {}
  HostWork(const HostWork&) = delete;
  HostWork(HostWork&&) = delete;
  HostWork& operator=(const HostWork&) = delete;
  HostWork& operator=(HostWork&&) = delete;

  ~HostWork() override {
    if (pending_ != 0) {
      tutti_release(pending_);
    }
  }

  Outcome await(Seconds limit) override {
    if (!done_) {
      auto outcome = Outcome::of(limit == kForever ? tutti_private_await(pending_) : tutti_wait(pending_, limit.count()));
      if (!outcome.isFinal()) {
        return outcome;
      }
      conclude(std::move(outcome));
    }
    return outcome_;
  }

  [[nodiscard]] int sourceRank() const override {
    const auto messages = transfer_.messages();
    if (messages.size() != 1 || messages[0].is_send != 0) {
      refuse("only a single receive has a source");
    }
    return messages[0].peer;
  }

  c10::intrusive_ptr<Future> getFuture() override;

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  [[nodiscard]] bool hasFutureResult() const override { return true; }
#endif

  c10::intrusive_ptr<Future> getFutureResult() override;

 private:
  friend class Host;

  void conclude(Outcome outcome);
  [[nodiscard]] int64_t resultCode() const {
    using enum c10d::WorkResult;
    const auto failure = outcome_.status == TUTTI_TIMED_OUT ? TIMEOUT : COMM_ERROR;
    return static_cast<int64_t>(outcome_.status == TUTTI_OK ? SUCCESS : failure);
  }
  [[nodiscard]] bool isCollective() const { return transfer_.messages().empty(); }

  Transfer transfer_;
  std::shared_ptr<Host> host_;
  tutti_pending pending_ = 0;
  std::optional<std::list<c10::intrusive_ptr<HostWork>>::iterator> place_;  // among the host's unfinished calls

  std::mutex concluding_;
  std::atomic<bool> done_ = false;
  Outcome outcome_;  // set before done_
  c10::intrusive_ptr<Future> resultFuture_;
};

// Keeps a call's tensors alive for as long as it may run, whatever the program does with its handle. Results that are
// copied into place get there when somebody waits for them, or by the next blocking collective or barrier.
class Host : public std::enable_shared_from_this<Host> {
 public:
  explicit Host(tutti_comm comm) : comm_(comm) {}

  [[nodiscard]] tutti_comm comm() const { return comm_; }

  WorkPtr run(const Label& label, Transfer&& transfer, Seconds limit) {
    for (const auto& earlier : sweep(true)) {
      earlier->wait();
    }
    auto work = c10::make_intrusive<HostWork>(label, std::move(transfer), nullptr);
    work->conclude(Outcome::of(work->transfer_.issue(comm_, {}, limit.count(), nullptr)));
    work->outcome_.check();
    return work;
  }

  WorkPtr start(const Label& label, Transfer&& transfer, Seconds limit) {
    auto parts = sweep(label.type == c10d::OpType::BARRIER);
    auto work = c10::make_intrusive<HostWork>(label, std::move(transfer), shared_from_this());
    check(work->transfer_.issue(comm_, {}, limit.count(), &work->pending_));
    if (work->pending_ == 0) {
      work->conclude({});
    } else {
      const std::scoped_lock lock(mutex_);
      work->place_ = unfinished_.insert(unfinished_.end(), work);
      owing_ += owesCopies(*work) ? 1 : 0;
    }
    if (parts.empty()) {
      return work;
    }
    parts.emplace_back(std::move(work));
    return c10::make_intrusive<Works>(Label{.type = label.type}, std::move(parts));
  }

  // After the communicator has been closed, which has ended all calls. Returns the failure of a collective that nobody
  // has waited for.
  Outcome settle() {
    Outcome unseen;
    for (const auto& work : unfinished()) {
      if (auto outcome = work->await(kForever); unseen.status == TUTTI_OK && work->isCollective()) {
        unseen = std::move(outcome);
      }
    }
    std::unique_lock lock(mutex_);
    const auto workers = workers_;
    lock.unlock();
    for (const auto& [routes, worker] : workers) {
      worker->drain();
    }
    return unseen;
  }

 private:
  friend class HostWork;

  static bool owesCopies(const HostWork& work) { return work.isCollective() && work.transfer_.hasCopies(); }

  std::vector<c10::intrusive_ptr<HostWork>> unfinished() {
    const std::scoped_lock lock(mutex_);
    return {unfinished_.begin(), unfinished_.end()};
  }

  // Concludes the calls that have finished, whenever their number has doubled. If asked, it returns the collectives that
  // still owe copies.
  std::vector<WorkPtr> sweep(bool findOwing) {
    std::vector<WorkPtr> owing;
    {
      const std::scoped_lock lock(mutex_);
      if (unfinished_.size() < sweepAt_ && !(findOwing && owing_ > 0)) {
        return owing;
      }
    }
    for (auto& work : unfinished()) {
      if (!work->isCompleted() && findOwing && owesCopies(*work)) {
        owing.emplace_back(std::move(work));
      }
    }
    const std::scoped_lock lock(mutex_);
    sweepAt_ = std::max<size_t>(1, 2 * unfinished_.size());
    return owing;
  }

  void forget(HostWork& work) {
    const std::scoped_lock lock(mutex_);
    if (work.place_) {
      unfinished_.erase(*work.place_);
      owing_ -= owesCopies(work) ? 1 : 0;
      sweepAt_ = std::min(sweepAt_, std::max<size_t>(1, 2 * unfinished_.size()));
    }
  }

  // Collectives finish in order, and so do the messages of one route: one thread can complete the futures of each.
  std::shared_ptr<Worker> workerFor(const HostWork& work) {
    std::vector<std::tuple<int, int, int>> routes;
    const bool anySource = work.retrieveOpType() == c10d::OpType::RECVANYSOURCE;
    for (const auto& message : work.transfer_.messages()) {
      routes.emplace_back(anySource ? -1 : message.peer, message.tag, message.is_send);
    }
    const std::scoped_lock lock(mutex_);
    if (!workers_.contains(routes)) {
      if (workers_.size() >= kIdleWorkers) {
        std::erase_if(workers_, [](const auto& entry) { return entry.second->isIdle(); });
      }
      workers_[routes] = std::make_shared<Worker>();
    }
    return workers_[routes];
  }

  static constexpr size_t kIdleWorkers = 16;  // the most that are kept

  tutti_comm comm_;
  std::mutex mutex_;
  std::list<c10::intrusive_ptr<HostWork>> unfinished_;
  size_t owing_ = 0;  // of those
  size_t sweepAt_ = 1;
  std::map<std::vector<std::tuple<int, int, int>>, std::shared_ptr<Worker>> workers_;
};

inline void HostWork::conclude(Outcome outcome) {
  std::unique_lock lock(concluding_);
  if (done_) {
    return;
  }
  try {
    if (outcome.status == TUTTI_OK && transfer_.hasCopies()) {
      transfer_.copy();
    }
  } catch (const std::exception& error) {
    outcome = Outcome::of(error);
  }
  end(outcome);
  outcome_ = std::move(outcome);
  done_ = true;
  const auto asked = resultFuture_;
  lock.unlock();
  if (asked) {
    asked->markCompleted(resultCode());
  }
  if (host_) {
    host_->forget(*this);
  }
}

inline c10::intrusive_ptr<Future> HostWork::getFuture() {
  auto future = newFuture();
  auto fulfil = [self = share(this), future] { self->complete(*future, self->await(kForever)); };
  awaitBeforeDdp(share(this));
  if (done_) {
    fulfil();
  } else if (const auto worker = host_->workerFor(*this); worker->isCurrent()) {
    fulfil();  // a callback of an earlier future has made this call, and may wait for it
  } else {
    worker->submit(std::move(fulfil));
    if (isInDdpHook()) {
      bucketWorker() = worker;
    }
  }
  return future;
}

// It is completed by whoever finds the call finished, which is a worker at the latest.
inline c10::intrusive_ptr<Future> HostWork::getFutureResult() {
  const std::scoped_lock lock(concluding_);
  if (!resultFuture_) {
    resultFuture_ = c10::make_intrusive<Future>(c10::IntType::get());
    if (done_) {
      resultFuture_->markCompleted(resultCode());
    } else {
      host_->workerFor(*this)->submit([self = share(this)] { self->await(kForever); });
    }
  }
  return resultFuture_;
}

}  // namespace tutti
