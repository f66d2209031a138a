// Lets signals and tutti's own exceptions reach DDP's backward pass, and keeps its buckets in order.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <memory>
#include <typeinfo>

#include "work.hpp"
#include "worker.hpp"

namespace tutti {

// DDP reduces a bucket in a hook of this kind, on the node that has accumulated its last gradient.
inline bool isInDdpHook() {
  const auto node = torch::autograd::get_current_node();
  return node && std::ranges::any_of(node->post_hooks(), [](const auto& hook) {
           const auto& object = *hook;
           return typeid(object) == typeid(torch::autograd::utils::LambdaPostHook);
         });
}

// If DDP is asking for the future of a bucket, has the backward pass wait for the call first. The future of any other
// caller may be meant to outlast the pass.
//
// DDP waits for its futures where no signal handler runs, in a callback that it queues for the end of the pass once the
// last bucket is under way. This callback comes before that one, so it adds no wait.
inline void awaitBeforeDdp(const WorkPtr& work) {
  if (isInDdpHook()) {
    torch::autograd::Engine::get_default_engine().queue_callback([work] { work->wait(); });
  }
}

// The worker that runs the callbacks of this thread's latest bucket.
inline std::weak_ptr<Worker>& bucketWorker() {
  thread_local std::weak_ptr<Worker> worker;
  return worker;
}

}  // namespace tutti
