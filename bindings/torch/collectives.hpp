// The collectives, under the names and with the arguments that PyTorch gives them.
#pragma once

#include <torch/version.h>

#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "transfer.hpp"
#include "work.hpp"

namespace tutti {

using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using Started = c10::intrusive_ptr<c10d::Work>;
using c10d::OpType;

template <typename Item>
const Item& only(const std::vector<Item>& items) {
  if (items.size() != 1) {
    refuse("a rank gives one tensor, or one list, to a call, not ", items.size());
  }
  return items[0];
}

// What any of PyTorch's classes of options says of when a call is to end.
struct Timing {
  bool async = true;
  Seconds limit{};  // 0 is the group's

  Timing() = default;

  template <typename Options>
  Timing(const Options& options) : async(options.asyncOp), limit(std::max<Seconds>(options.timeout, Seconds::zero())) {}
};

// Each method describes a transfer, and hands it to submit.
class Collectives : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) final {
    return only(tensors).is_sparse() ? allreduce_sparse(tensors, opts) : allreduceAll(OpType::ALLREDUCE, tensors, opts);
  }

  Started allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) final {
    return allreduceAll(OpType::ALLREDUCE_COALESCED, tensors, opts);
  }

  // Every rank gets all ranks' entries. The lengths have to be known first, so the call does not return early.
  Started allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) final {
    const auto& tensor = only(tensors);
    if (opts.reduceOp.op_ != c10d::ReduceOp::SUM) {
      refuse("sparse tensors can be summed, but have no other reduction");
    }
    auto work = c10::make_intrusive<Work>(Label{OpType::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", tensors, tensors});
    const at::NoGradGuard noAutograd;
    const auto own = tensor.detach().coalesce();
    const auto lengths = concatenate(at::full({1}, own._nnz(), own.indices().options()), Counts(getSize(), 1), opts).cpu();
    const at::IntArrayRef rows(lengths.const_data_ptr<int64_t>(), getSize());
    const auto indices = concatenate(own.indices().t(), rows, opts).t();
    tensor.copy_(
        at::_sparse_coo_tensor_unsafe(indices, concatenate(own.values(), rows, opts), own.sizes(), own.options()).coalesce());
    work->end({});
    return work;
  }

  Started reduce(Tensors& tensors, const c10d::ReduceOptions& opts) final {
    Transfer transfer;
    const bool isRoot = opts.rootRank == getRank();
    const auto plain = isRoot ? transfer.readAndWrite(only(tensors)) : transfer.read(only(tensors));
    transfer.add({TUTTI_REDUCE, isRoot ? plain : Buffer(), plain, plain.numel(), &opts.reduceOp, opts.rootRank});
    return submit({OpType::REDUCE, "tutti:reduce", tensors, tensors}, std::move(transfer), opts);
  }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) final {
    Transfer transfer;
    const auto plain = opts.rootRank == getRank() ? transfer.read(only(tensors)) : transfer.write(only(tensors));
    transfer.add({TUTTI_BROADCAST, plain, plain, plain.numel(), nullptr, opts.rootRank});
    return submit({OpType::BROADCAST, "tutti:broadcast", tensors, tensors}, std::move(transfer), opts);
  }

  Started allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) final {
    Transfer transfer;
    addAllgather(transfer, only(outputs), only(inputs));
    return submit({OpType::ALLGATHER, "tutti:all_gather", inputs, outputs[0]}, std::move(transfer), opts);
  }

  // There is a list of outputs for each rank, and in it a tensor for each input.
  Started allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) final {
    Tensors all;
    for (const auto& ofRank : outputs) {
      checkPairs(ofRank, inputs);
      all.insert(all.end(), ofRank.begin(), ofRank.end());
    }
    Transfer transfer;
    for (size_t i = 0; i < inputs.size(); i++) {
      Tensors blocks;
      for (const auto& ofRank : outputs) {
        blocks.push_back(ofRank[i]);
      }
      addAllgather(transfer, blocks, inputs[i]);
    }
    return submit({OpType::ALLGATHER_COALESCED, "tutti:all_gather", inputs, all}, std::move(transfer), opts);
  }

  Started _allgather_base(at::Tensor& whole, at::Tensor& own, const c10d::AllgatherOptions& opts) final {
    return allgatherInto(OpType::_ALLGATHER_BASE, whole, own, opts);
  }

  Started allgather_into_tensor_coalesced(Tensors& wholes, Tensors& owns, const c10d::AllgatherOptions& opts) final {
    return allgatherInto(OpType::COALESCED, wholes, owns, opts);
  }

  Started reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) final {
    const auto& own = only(outputs);
    const auto counts = unevenCounts(only(inputs), own);
    Transfer transfer;
    transfer.add(
        {TUTTI_REDUCE_SCATTER, transfer.write(own), transfer.readAll(inputs[0]), own.numel(), &opts.reduceOp, 0, {}, counts});
    return submit({OpType::REDUCE_SCATTER, "tutti:reduce_scatter", inputs[0], outputs}, std::move(transfer), opts);
  }

  Started _reduce_scatter_base(at::Tensor& own, at::Tensor& whole, const c10d::ReduceScatterOptions& opts) final {
    return reduceScatterFrom(OpType::_REDUCE_SCATTER_BASE, own, whole, opts);
  }

  Started reduce_scatter_tensor_coalesced(Tensors& owns, Tensors& wholes, const c10d::ReduceScatterOptions& opts) final {
    return reduceScatterFrom(OpType::COALESCED, owns, wholes, opts);
  }

  Started gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) final {
    const auto& own = only(inputs);
    const auto blocks = blocksAtRoot(outputs, own, opts.rootRank);
    Transfer transfer;
    const auto dst = blocks.empty() ? Buffer() : transfer.writeAll(blocks);
    transfer.add({TUTTI_GATHER, dst, transfer.read(own), own.numel(), nullptr, opts.rootRank});
    return submit({OpType::GATHER, "tutti:gather", inputs, blocks}, std::move(transfer), opts);
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Started gather_single(at::Tensor& whole, at::Tensor& own, const c10d::GatherOptions& opts) final {
    Transfer transfer;
    auto src = transfer.read(own);
    Buffer dst;
    if (opts.rootRank == getRank()) {
      checkWhole(whole, own);
      const auto plain = transfer.write(whole);
      dst = plain;
      src = transfer.apart(src, plain, getRank());
    }
    transfer.add({TUTTI_GATHER, dst, src, own.numel(), nullptr, opts.rootRank});
    return submit({OpType::GATHER, "tutti:gather", own, whole}, std::move(transfer), opts);
  }
#endif

  Started scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) final {
    const auto& own = only(outputs);
    const auto blocks = blocksAtRoot(inputs, own, opts.rootRank);
    Transfer transfer;
    const auto src = blocks.empty() ? Buffer() : transfer.readAll(blocks);
    transfer.add({TUTTI_SCATTER, transfer.write(own), src, own.numel(), nullptr, opts.rootRank});
    return submit({OpType::SCATTER, "tutti:scatter", blocks, outputs}, std::move(transfer), opts);
  }

  Started alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) final {
    const auto received = countsOf(outputs);
    const auto sent = countsOf(inputs);
    Transfer transfer;
    transfer.add({TUTTI_ALL_TO_ALL, transfer.writeAll(outputs), transfer.readAll(inputs), 0, nullptr, 0, received, sent});
    return submit({OpType::ALLTOALL, "tutti:all_to_all", inputs, outputs}, std::move(transfer), opts);
  }

  Started alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputRows, std::vector<int64_t>& inputRows,
                        const c10d::AllToAllOptions& opts) final {
    const auto received = splitCounts(output, outputRows);
    const auto sent = splitCounts(input, inputRows);
    Transfer transfer;
    Call call{TUTTI_ALL_TO_ALL, transfer.write(output), transfer.read(input)};
    if (!outputRows.empty() || !inputRows.empty()) {
      call.dstCounts = received;
      call.srcCounts = sent;
    } else if (received == sent) {
      call.count = sent[0];
    } else {
      refuse("the output has ", output.numel(), " elements, but the input has ", input.numel());
    }
    transfer.add(call);
    return submit({OpType::ALLTOALL_BASE, "tutti:all_to_all", input, output}, std::move(transfer), opts);
  }

 protected:
  virtual WorkPtr submit(const Label& label, Transfer&& transfer, Timing timing) = 0;

 private:
  using Counts = c10::SmallVector<int64_t, 8>;

  Started allreduceAll(OpType type, const Tensors& tensors, const c10d::AllreduceOptions& opts) {
    Transfer transfer;
    for (const auto& tensor : tensors) {
      const auto plain = transfer.readAndWrite(tensor);
      transfer.add({TUTTI_ALL_REDUCE, plain, plain, plain.numel(), &opts.reduceOp});
    }
    return submit({type, "tutti:all_reduce", tensors, tensors}, std::move(transfer), opts);
  }

  void addAllgather(Transfer& transfer, const Tensors& blocks, const at::Tensor& own) const {
    const auto counts = unevenCounts(blocks, own);
    transfer.add({TUTTI_ALL_GATHER, transfer.writeAll(blocks), transfer.read(own), own.numel(), nullptr, 0, counts});
  }

  Started allgatherInto(OpType type, at::TensorList wholes, at::TensorList owns, Timing timing) {
    checkPairs(wholes, owns);
    Transfer transfer;
    for (size_t i = 0; i < owns.size(); i++) {
      checkWhole(wholes[i], owns[i]);
      const auto dst = transfer.write(wholes[i]);
      transfer.add({TUTTI_ALL_GATHER, dst, transfer.apart(transfer.read(owns[i]), dst, getRank()), owns[i].numel()});
    }
    return submit({type, "tutti:all_gather", owns, wholes}, std::move(transfer), timing);
  }

  Started reduceScatterFrom(OpType type, at::TensorList owns, at::TensorList wholes, const c10d::ReduceScatterOptions& opts) {
    checkPairs(owns, wholes);
    Transfer transfer;
    for (size_t i = 0; i < owns.size(); i++) {
      checkWhole(wholes[i], owns[i]);
      const auto dst = transfer.write(owns[i]);
      transfer.add(
          {TUTTI_REDUCE_SCATTER, dst, transfer.apart(transfer.read(wholes[i]), dst, getRank()), dst.numel(), &opts.reduceOp});
    }
    return submit({type, "tutti:reduce_scatter", wholes, owns}, std::move(transfer), opts);
  }

  // Returns the rows of all ranks, each of which has as many as is given.
  at::Tensor concatenate(const at::Tensor& own, at::IntArrayRef rows, Timing timing) {
    auto shape = own.sizes().vec();
    shape[0] = std::reduce(rows.begin(), rows.end());
    auto all = at::empty(shape, own.options());
    Transfer transfer;
    transfer.add({TUTTI_ALL_GATHER, transfer.write(all), transfer.read(own), own.numel(), nullptr, 0, splitCounts(all, rows)});
    timing.async = false;
    submit({OpType::ALLGATHER}, std::move(transfer), timing)->wait();
    return all;
  }

  static void checkPairs(at::TensorList outputs, at::TensorList inputs) {
    if (outputs.size() != inputs.size()) {
      refuse("there are ", outputs.size(), " outputs for ", inputs.size(), " inputs");
    }
  }

  void checkWhole(const at::Tensor& whole, const at::Tensor& own) const {
    if (whole.numel() != getSize() * own.numel()) {
      refuse(whole.numel(), " elements are not ", own.numel(), " for each of ", getSize(), " ranks");
    }
  }

  [[nodiscard]] Counts countsOf(at::TensorList blocks) const {
    if (std::cmp_not_equal(blocks.size(), getSize())) {
      refuse("the list has ", blocks.size(), " tensors, for ", getSize(), " ranks");
    }
    Counts counts;
    for (const auto& block : blocks) {
      counts.push_back(block.numel());
    }
    return counts;
  }

  // Returns none if all blocks are as long as this rank's.
  [[nodiscard]] Counts unevenCounts(at::TensorList blocks, const at::Tensor& own) const {
    auto counts = countsOf(blocks);
    if (counts[getRank()] != own.numel()) {
      refuse("tensor ", getRank(), " of the list has ", counts[getRank()], " elements, not ", own.numel());
    }
    return std::ranges::count(counts, own.numel()) == getSize() ? Counts() : counts;
  }

  [[nodiscard]] at::TensorList blocksAtRoot(const Lists& lists, const at::Tensor& own, int64_t root) const {
    if (root != getRank()) {
      return {};
    }
    if (!unevenCounts(only(lists), own).empty()) {
      refuse("all tensors of the root's list need ", own.numel(), " elements");
    }
    return lists[0];
  }

  // Returns the elements of each rank's rows. With no rows given, all ranks have as many.
  [[nodiscard]] Counts splitCounts(const at::Tensor& tensor, at::IntArrayRef rows) const {
    const int64_t length = tensor.dim() > 0 ? tensor.size(0) : 1;
    auto counts = rows.empty() ? Counts(getSize(), length / getSize()) : Counts(rows.begin(), rows.end());
    const bool inRange = std::ranges::all_of(counts, [&](int64_t count) { return 0 <= count && count <= length; });
    if (std::cmp_not_equal(counts.size(), getSize()) || !inRange || std::reduce(counts.begin(), counts.end()) != length) {
      refuse(length, " rows cannot be split into ", at::IntArrayRef(counts), " for ", getSize(), " ranks");
    }
    for (auto& count : counts) {
      count *= tensor.numel() / std::max<int64_t>(length, 1);
    }
    return counts;
  }
};

}  // namespace tutti
