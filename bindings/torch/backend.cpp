// The c10d backend "tutti". It converts PyTorch's types to libtutti's, and is all one translation unit, since most of
// the time of a build goes into PyTorch's headers. tutti/_torch in the Python package builds and loads it.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <numeric>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <utility>
#include <vector>

#include "collectives.hpp"
#include "gpu.hpp"
#include "host.hpp"

namespace tutti {
namespace {

constexpr const char* kName = "tutti";

// The calls of one thread between startCoalescing and endCoalescing.
struct Batch {
  struct Message {
    at::Tensor tensor;
    int peer, tag;
    bool isSend;
  };

  std::vector<Message> messages;
  std::vector<WorkPtr> collectives;
};

// One group. Its CPU and CUDA tensors have a communicator each, and so an order each.
class Backend final : public Collectives {
 public:
  // Takes over host. After a failure it has closed that, and returns nothing.
  static c10::intrusive_ptr<Backend> make(tutti_comm host, std::chrono::milliseconds timeout, Outcome& outcome) {
    tutti_info info{};
    tutti_describe(host, &info);
    tutti_set_call_timeout(host, Seconds(timeout).count());
    std::vector<int> everyone(info.size);
    std::iota(everyone.begin(), everyone.end(), 0);
    tutti_comm gpus = 0;
    outcome = Outcome::of(tutti_subset(host, everyone.data(), info.size, &gpus));
    if (outcome.status != TUTTI_OK) {
      tutti_close(host);
      return nullptr;
    }
    auto backend = c10::make_intrusive<Backend>(info, host, gpus, timeout);
    const std::scoped_lock lock(open().mutex);
    open().backends.push_back(backend);
    return backend;
  }

  Backend(const tutti_info& info, tutti_comm host, tutti_comm gpus, std::chrono::milliseconds timeout)
      : Collectives(info.rank, info.size), host_(std::make_shared<Host>(host)), gpus_(gpus), timeout_(timeout) {}

  // Those that this process has made and not closed, oldest first.
  static std::vector<c10::intrusive_ptr<Backend>> all() {
    const std::scoped_lock lock(open().mutex);
    auto backends = open().backends;
    std::erase_if(backends, [](const auto& backend) { return backend->process_ != getpid(); });
    return backends;
  }

  [[nodiscard]] tutti_comm comm() const { return host_->comm(); }

  // NOLINTNEXTLINE(readability-const-return-type): as PyTorch declares it
  [[nodiscard]] const std::string getBackendName() const override { return kName; }
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  [[nodiscard]] bool supportsSplitting() const override { return true; }
  [[nodiscard]] bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<Options>(kName, timeout_); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }

  void setTimeout(std::chrono::milliseconds timeout) override {
    check(tutti_set_call_timeout(comm(), Seconds(timeout).count()));
    check(tutti_set_call_timeout(gpus_.comm(), Seconds(timeout).count()));
    timeout_ = timeout;
  }

  // Like NCCL's, it also waits for this rank's GPU.
  Started barrier(const c10d::BarrierOptions& opts) override {
    gpus_.synchronize();
    Transfer transfer;
    transfer.add({TUTTI_BARRIER});
    return submit({OpType::BARRIER, "tutti:barrier"}, std::move(transfer), opts);
  }

  // Every call names the ranks that it has waited for in vain.
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool /*waitAllRanks*/) override { barrier(opts)->wait(); }

  Started send(Tensors& tensors, int peer, int tag) override {
    return message({OpType::SEND, "tutti:send", tensors, tensors}, {only(tensors), peer, tag, true});
  }

  Started recv(Tensors& tensors, int peer, int tag) override {
    return message({OpType::RECV, "tutti:recv", tensors, tensors}, {only(tensors), peer, tag, false});
  }

  Started recvAnysource(Tensors& tensors, int tag) override {
    if (!only(tensors).is_cpu()) {
      refuse("a receive from any rank takes a CPU tensor; name the source");
    }
    Transfer transfer;
    transfer.addMessage(tensors[0], -1, tag, false);
    transfer.leaveSourceOpen();
    return submit({OpType::RECVANYSOURCE, "tutti:recvAnySource", tensors, tensors}, std::move(transfer), {});
  }

  void startCoalescing() override { batches()[comm()] = {}; }

  // Only now are messages looked at, so that a refusal does not leave PyTorch in the middle of a batch.
  Started endCoalescing() override {
    auto entry = batches().extract(comm());
    if (!entry) {
      refuse("this thread has not started to coalesce calls");
    }
    auto& [messages, works] = entry.mapped();
    Tensors outputs;
    if (!messages.empty()) {
      Transfer transfer;
      for (const auto& [tensor, peer, tag, isSend] : messages) {
        transfer.addMessage(tensor, peer, tag, isSend);
        outputs.push_back(tensor);
      }
      works.push_back(submit({OpType::COALESCED, "tutti:coalesced", outputs, outputs}, std::move(transfer), {}));
    }
    if (works.size() <= 1) {
      return works.empty() ? finished({}) : works[0];
    }
    outputs.clear();
    for (const auto& work : works) {
      std::ranges::copy(work->outputs(), std::back_inserter(outputs));
    }
    return c10::make_intrusive<Works>(Label{.outputs = outputs}, std::move(works));
  }

  // Older versions of PyTorch ask once for each kind of device, and keep the first answer.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override {
    if (std::ranges::find(ranks, getRank()) == ranks.end()) {
      return nullptr;
    }
    auto part = latestSplit_.second.lock();
    if (!part || latestSplit_.first.lock() != store) {
      part = subset(ranks, opts->timeout);
      latestSplit_ = {c10::weak_intrusive_ptr(store), c10::weak_intrusive_ptr(part)};
    }
    return part;
  }

  // Only the ranks that stay call it. PyTorch then destroys this group.
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override {
    constexpr int kShrinkAbort = 1;
    if ((flags & kShrinkAbort) != 0) {
      fail("it called shrink_group");
    }
    std::vector<int> ranks(getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::erase_if(ranks, [&](int rank) { return std::ranges::find(excluded, rank) != excluded.end(); });
    auto survivors = subset(ranks, opts ? opts->timeout : timeout_.load());
    replaced_ = true;
    return survivors;
  }

  void shutdown() override {
    const auto outcome = close();
    if (outcome.status == TUTTI_OK || replaced_) {
      return;
    }
    // An exception leaves destroy_process_group half done, so a program that is cleaning up after one failure is only
    // warned of the next.
    if (Outcome::raised() == earlierFailures_ || outcome.status == TUTTI_INTERRUPTED) {
      outcome.raise();
    }
    callPython("tutti::warn", {outcome.message});
  }

  void abort() override {
    fail("the process group was aborted");
    close();
  }

  void fail(const char* reason) {
    tutti_abort(comm(), reason);
    tutti_abort(gpus_.comm(), reason);
  }

  // Returns the first failure that no call has returned.
  Outcome close() {
    {
      const std::scoped_lock lock(open().mutex);
      if (process_ != getpid() || std::erase_if(open().backends, [&](const auto& other) { return other.get() == this; }) == 0) {
        return {};
      }
    }
    gpus_.drain(true);
    auto ofHost = Outcome::of(tutti_close(comm()));
    const auto ofGpus = Outcome::of(tutti_close(gpus_.comm()));
    gpus_.drain(false);
    const auto unseen = host_->settle();
    if (ofHost.status != TUTTI_OK) {
      return ofHost;
    }
    return unseen.status == TUTTI_OK && gpus_.isUsed() ? ofGpus : unseen;
  }

  // On the host, the other ranks there can map this memory, so calls on it copy less.
  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    if (!options.device().is_cpu() || size <= 0) {
      return at::empty({size}, options);
    }
    void* memory = nullptr;
    check(tutti_alloc(static_cast<size_t>(size) * options.dtype().itemsize(), nullptr, &memory));
    return at::from_blob(memory, {size}, [](void* unused) { tutti_free(unused); }, options);
  }

 protected:
  WorkPtr submit(const Label& label, Transfer&& transfer, Timing timing) override {
    calls_ += transfer.messages().empty() ? 1 : 0;
    auto* batch = currentBatch();
    const bool async = timing.async || batch != nullptr;
    WorkPtr work;
    if (transfer.device().is_cpu()) {
      if (gpus_.isUsed()) {  // a call there was only queued, and the group's next one has to tell of its failure
        check(tutti_check(gpus_.comm()));
      }
      work =
          async ? host_->start(label, std::move(transfer), timing.limit) : host_->run(label, std::move(transfer), timing.limit);
    } else {
      work = async ? gpus_.start(label, std::move(transfer), timing.limit) : gpus_.run(label, std::move(transfer), timing.limit);
    }
    if (batch != nullptr) {
      batch->collectives.push_back(work);
    }
    return work;
  }

 private:
  struct Open {
    std::mutex mutex;
    std::vector<c10::intrusive_ptr<Backend>> backends;
  };

  // It is never destroyed: that would be after the interpreter has ended.
  static Open& open() {
    static auto* const instance = new Open;  // NOLINT(cppcoreguidelines-owning-memory)
    return *instance;
  }

  static std::map<tutti_comm, Batch>& batches() {
    thread_local std::map<tutti_comm, Batch> ofThread;
    return ofThread;
  }

  [[nodiscard]] Batch* currentBatch() const {
    const auto entry = batches().find(comm());
    return entry == batches().end() ? nullptr : &entry->second;
  }

  Started message(const Label& label, Batch::Message message) {
    if (auto* batch = currentBatch()) {
      batch->messages.push_back(std::move(message));
      return finished(label);
    }
    Transfer transfer;
    transfer.addMessage(message.tensor, message.peer, message.tag, message.isSend);
    return submit(label, std::move(transfer), {});
  }

  [[nodiscard]] c10::intrusive_ptr<Backend> subset(const std::vector<int>& ranks, std::chrono::milliseconds timeout) const {
    tutti_comm part = 0;
    check(tutti_subset(comm(), ranks.data(), static_cast<int>(ranks.size()), &part));
    Outcome outcome;
    auto backend = make(part, timeout, outcome);
    outcome.check();
    return backend;
  }

  std::shared_ptr<Host> host_;
  Gpus gpus_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> calls_ = 0;
  pid_t process_ = getpid();
  uint64_t earlierFailures_ = Outcome::raised();
  bool replaced_ = false;
  std::pair<c10::weak_intrusive_ptr<c10d::Store>, c10::weak_intrusive_ptr<c10d::Backend>> latestSplit_{
      c10::intrusive_ptr<c10d::Store>(), c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace
}  // namespace tutti

// What the Python package calls, through ctypes. A status is that of the thread's latest call of libtutti.
#pragma GCC visibility push(default)
extern "C" {

// Makes a backend, which owns comm, and gives it to the process group that is registered as carrier.
tutti_status tutti_torch_attach(const char* carrier, const char* name, tutti_comm comm, int64_t milliseconds) {
  tutti::Outcome outcome;
  if (const auto backend = tutti::Backend::make(comm, std::chrono::milliseconds(milliseconds), outcome)) {
    backend->setGroupUid(name);
    c10d::resolve_process_group(carrier)->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
  }
  return outcome.status;
}

// Returns the host's communicator of the group with that name, or 0 if that is not tutti's.
tutti_comm tutti_torch_find(const char* name) {
  tutti_comm found = 0;
  for (const auto& backend : tutti::Backend::all()) {
    found = backend->getGroupUid() == name ? backend->comm() : found;
  }
  return found;
}

// Reports whether the callbacks of this thread's latest bucket have run. It waits briefly, so that signals are handled.
int tutti_torch_await_bucket() {
  constexpr std::chrono::milliseconds kBriefly{100};
  const auto worker = tutti::bucketWorker().lock();
  return !worker || worker->isIdle(kBriefly) ? 1 : 0;
}

// Closes all groups, newest first. With a reason it fails them first, and is silent.
void tutti_torch_close_all(const char* reason) {
  const auto backends = tutti::Backend::all();
  for (auto backend = backends.rbegin(); backend != backends.rend(); ++backend) {
    if (reason != nullptr) {
      (*backend)->fail(reason);
    }
    if (const auto outcome = (*backend)->close(); outcome.status != TUTTI_OK && reason == nullptr) {
      std::fputs((outcome.message + "\n").c_str(), stderr);
    }
  }
}
}
#pragma GCC visibility pop
