// tutti.cuh lets a kernel communicate without returning to the host. It needs compute capability 7.0.
//
// A kernel takes a tutti::Channels or a tutti::Queue by value, and Go passes the *cuda.Channels or the
// *cuda.Queue to Stream.Launch in its place.
//
// No wait outlasts a failure: each returns false once the communicator or the queue has failed. The kernel should
// then return; Stream.Sync tells why. A wait for a rank that has closed its channels is such a failure.
//
// A PortChannel reaches any rank, by way of a proxy on the host:
//
//   const tutti::PortChannel peer = ch.port(1 - ch.rank());
//   peer.put(/*dst=*/1024, /*src=*/0, /*bytes=*/1024);
//   peer.signal();                          // or both at once, by putWithSignal
//   if (!peer.flush()) return;              // the source may now be overwritten
//   if (!peer.wait()) return;               // the peer's put is now at ch.at<char>(1024)
//
// A MemoryChannel reaches a rank whose window is mapped, without the host:
//
//   const tutti::MemoryChannel peer = ch.memory(1 - ch.rank());
//   if (!peer.mapped()) return;
//   *peer.at<int>(0) = 7;
//   peer.signal();
//   if (!peer.wait()) return;               // the peer's store is now at ch.at<int>(0)
//   peer.putPacket(/*offset=*/16, data, /*flag=*/1);
//   if (!peer.waitPacket(16, &data, 1)) return;
//
// A Queue reaches a Go function:
//
//   const tutti::u64 ticket = q.push({a, b});
//   if (!q.wait(ticket)) return;            // the function has returned
//
// Start at class Channels, at the end. Namespace detail is not for use, and a kernel must be compiled with the
// header of the version of tutti that launches it.
#pragma once

namespace tutti {

using u32 = unsigned int;
using u64 = unsigned long long;

namespace detail {

// The host raises every counter that it keeps to this, or beyond, when it fails.
constexpr u64 released = 1ull << 62;

__device__ inline u64 acquire(const u64* p) {
  u64 v;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}

__device__ inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ inline void store(void* p, u64 a, u64 b) {
  asm volatile("st.relaxed.sys.v2.u64 [%0], {%1, %2};" ::"l"(p), "l"(a), "l"(b) : "memory");
}

__device__ inline long long nanoseconds() {
  long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Waits until a counter that the host keeps has reached target, and returns it.
__device__ inline u64 reach(const u64* counter, u64 target) {
  u64 v;
  do v = acquire(counter);
  while (v < target);
  return v;
}

}  // namespace detail

// A Trigger is a request to the proxy. The top bit of each word belongs to the queue, and is lost.
struct alignas(16) Trigger {
  u64 a, b;
};

// A Queue carries triggers from any number of threads to one proxy: a goroutine on the host.
//
// Invariants:
//   - Ticket t uses slot t mod slots, and is written only once more than t - slots triggers are done.
//   - The top bits of both words tell the lap, so the proxy knows a whole, new trigger and clears nothing.
//   - The proxy takes triggers in the order of their tickets, and counts in *done those that it has handled.
class Queue {
 public:
  // Queues t and returns its ticket; waits while the queue is full. The proxy sees all that this thread wrote
  // before, and all that it synchronised with, as by __syncthreads.
  __device__ u64 push(Trigger t) const {
    const u64 known = *(volatile u64*)&local_->done;
    const u64 ticket = atomicAdd(&local_->next, 1);
    detail::fence();
    if (ticket >= known + slots_) atomicMax(&local_->done, detail::reach(done_, ticket - slots_ + 1));
    const u64 top = 1ull << 63, lap = ticket & slots_ ? 0 : top;
    detail::store(ring_ + (ticket & (slots_ - 1)), (t.a & ~top) | lap, (t.b & ~top) | lap);
    return ticket;
  }

  // Waits until the proxy has handled the trigger with this ticket, and all before it.
  __device__ bool wait(u64 ticket) const { return detail::reach(done_, ticket + 1) < detail::released; }

  // Tells whether the proxy has stopped. This reads host memory, and takes about a microsecond.
  __device__ bool failed() const { return detail::acquire(done_) >= detail::released; }

 private:
  struct Local {
    u64 next, apart[15], done;  // done lags behind *done_, and saves reading host memory
  };
  Trigger* ring_;
  const u64* done_;
  Local* local_;
  u64 slots_;
};

// A Packet carries 8 bytes, and its flag travels with them, so it needs neither fence nor signal.
struct alignas(16) Packet {
  u64 low, high;  // each is 32 bits of data under the flag
};

class Channels;

namespace detail {

struct Peer {
  char* window;    // the peer's, or null if it is not mapped
  u64* remote;     // this rank's "arrived" in the peer's table
  u64 arrived;     // signals on the memory channel
  u64 awaited[2];  // waits so far on the port channel, and on the memory channel
};

// What a peer has told this rank, in host memory.
struct Mailbox {
  u64 signals;  // on the port channel
  u64 left;     // 1 once it has closed, and all that it sent has arrived
};

// What both kinds of channel share: the way to the proxy, and the way to wait.
class Channel {
 protected:
  friend class tutti::Channels;
  enum : u64 { Report, Put = 1, Signal = 2, Flush = 4 };
  enum : u64 { Overdue, Stranded, Unmapped };

  // A value too large for its field becomes the largest, which the proxy refuses.
  __device__ u64 push(u64 kind, u64 dst, u64 src, u64 size) const {
    constexpr u64 most = (1ull << 36) - 1;
    size = min(size, most);
    return queue_.push({min(dst, most) | (size >> 9) << 36,
                        min(src, most) | (size & 511) << 36 | kind << 45 | u64(min(peer_, 0x7FFFu)) << 48});
  }

  // Has the proxy fail the communicator, and returns false.
  __device__ bool fail(u64 why) const { return queue_.wait(push(Report, why, 0, 0)); }

  // Polls until done. The proxy hears of a long wait at each doubling, and looks into the peer.
  template <class F>
  __device__ bool spin(F done) const {
    long long start = 0, due = 1 << 27;
    for (u32 i = 1; !done(); i++) {
      if (i % 4096) continue;
      if (queue_.failed()) return false;
      if (acquire(&mailbox_->left) == 1) return done() || fail(Stranded);
      const long long now = nanoseconds();
      if (!start) start = now;
      if (now - start >= due) push(Report, Overdue, due / 1000000, 0), due *= 2;
    }
    return true;
  }

  Queue queue_;
  Peer* state_;  // null if there is no such rank
  const Mailbox* mailbox_;
  char* own_;  // this rank's window
  u32 peer_;
};

}  // namespace detail

// A PortChannel asks the proxy to move bytes from this rank's window to a peer's. It reaches any rank. Offsets
// are in bytes. A range outside a window, or a put onto its own source, fails the communicator. One thread makes each call.
class PortChannel : detail::Channel {
 public:
  // Starts to copy bytes from offset src of this rank's window to offset dst of the peer's.
  __device__ void put(u64 dst, u64 src, u64 bytes) const { push(Put, dst, src, bytes); }

  // Ends one wait of the peer, once the puts before it have arrived.
  __device__ void signal() const { push(Signal, 0, 0, 0); }

  // Does put and signal with one trigger.
  __device__ void putWithSignal(u64 dst, u64 src, u64 bytes) const { push(Put | Signal, dst, src, bytes); }

  // Waits until the puts before it have read their sources, which may then be overwritten.
  __device__ bool flush() const { return queue_.wait(push(Flush, 0, 0, 0)); }

  // Waits for the peer's next signal on this channel.
  __device__ bool wait() const {
    if (!state_) return flush();  // the proxy reports that there is no such peer
    const u64 target = atomicAdd(&state_->awaited[0], 1) + 1;
    u64 seen;
    return spin([&] { return (seen = detail::acquire(&mailbox_->signals)) >= target; }) && seen < detail::released;
  }

 private:
  friend class Channels;
};

// A MemoryChannel loads from and stores to a peer's window directly. Nothing checks its offsets.
class MemoryChannel : detail::Channel {
 public:
  // Tells whether the peer's window is mapped. If not, only the port channel reaches it: at must not be used, and
  // the other calls fail the communicator.
  __device__ bool mapped() const { return state_ && state_->window; }

  // Returns the address of a byte offset in the peer's window.
  template <class T>
  __device__ T* at(u64 offset) const {
    return reinterpret_cast<T*>(state_->window + offset);
  }

  // Ends one wait of the peer, which then sees all that this thread wrote or synchronised with.
  __device__ void signal() const {
    if (!usable()) return;
    detail::fence();
    asm volatile("red.relaxed.sys.add.u64 [%0], 1;" ::"l"(state_->remote) : "memory");
  }

  // Waits for the peer's next signal on this channel.
  __device__ bool wait() const {
    if (!usable()) return false;
    const u64 target = atomicAdd(&state_->awaited[1], 1) + 1;
    return spin([&] { return detail::acquire(&state_->arrived) >= target; });
  }

  // Writes a packet at an offset, a multiple of 16, in the peer's window. The flag must differ from the one that
  // lies there: count rounds from 1, in memory that starts as zeros.
  __device__ void putPacket(u64 offset, u64 data, u32 flag) const {
    if (usable()) detail::store(at<Packet>(offset), u64(flag) << 32 | u32(data), u64(flag) << 32 | data >> 32);
  }

  // Waits until the peer's packet at an offset in this rank's own window has this flag, and reads it.
  __device__ bool waitPacket(u64 offset, u64* data, u32 flag) const {
    return usable() && spin([&] {
      u64 low, high;
      asm volatile("ld.relaxed.sys.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(own_ + offset) : "memory");
      if (low >> 32 != flag || high >> 32 != flag) return false;
      *data = high << 32 | u32(low);
      return true;
    });
  }

 private:
  friend class Channels;
  __device__ bool usable() const { return mapped() || fail(Unmapped); }
};

// Channels connects this rank's window with that of every rank of a communicator, itself included.
class Channels {
 public:
  // Return this rank's number, and the number of ranks.
  __device__ int rank() const { return rank_; }
  __device__ int size() const { return size_; }

  // Returns the address of a byte offset in this rank's window.
  template <class T>
  __device__ T* at(u64 offset) const {
    return reinterpret_cast<T*>(window_ + offset);
  }

  // Return the two channels to a rank, which count their signals apart.
  __device__ PortChannel port(int peer) const { return to<PortChannel>(peer); }
  __device__ MemoryChannel memory(int peer) const { return to<MemoryChannel>(peer); }

  // Tells whether the communicator has failed, to a kernel that runs long without waiting. It takes a microsecond.
  __device__ bool failed() const { return queue_.failed(); }

 private:
  template <class C>
  __device__ C to(int peer) const {
    C made;
    detail::Channel& c = made;
    c.queue_ = queue_, c.mailbox_ = mailboxes_ + peer, c.own_ = window_, c.peer_ = peer;
    c.state_ = peer >= 0 && peer < size_ ? peers_ + peer : nullptr;
    return made;
  }

  Queue queue_;
  char* window_;
  detail::Peer* peers_;
  const detail::Mailbox* mailboxes_;
  int rank_, size_;
};

}  // namespace tutti
