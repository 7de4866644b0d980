// The stand-in's state: its memory, and which of its work is known to have ended before which.
//
// Kernels compute at once. Each stream, each event and the host carry a vector clock, so two uses of
// the same bytes with no wait between them are found on every run, whatever the timing.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace stand_in {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
constexpr int STREAMS = 33;  // The default one and a pool, as in CUDA.
constexpr int POISON = 0xff;  // NaN as a float, and -1 as an integer.
constexpr int64_t CAPACITY = int64_t{4} << 30;
// Set in every device address, so that host code which follows one crashes.
constexpr uintptr_t FAR = uintptr_t{1} << 62;
inline const c10::Device DEVICE(TYPE, 0);

using Clock = std::array<uint64_t, STREAMS>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Moment {
  int stream;
  uint64_t tick;
  bool before(const Clock& clock) const { return tick <= clock[stream]; }
};

struct Use {
  Moment at;
  int64_t begin, end;
  bool writes;
};

struct Block {
  char* bytes;
  int64_t size;
  int stream;
  std::vector<Use> uses;
  std::set<int> recorded;
};

// A non-blocking copy to or from pinned memory, which the host has not waited for.
struct Transfer {
  Moment at;
  std::shared_ptr<char> pinned;
  char* address;
  std::vector<char> bytes;
  bool to_host;
};

struct Counts {
  int64_t to_device, to_host, bytes_to_device, bytes_to_host, synchronizations, kernels;
};

inline void join(Clock& clock, const Clock& other) {
  for (int stream = 0; stream < STREAMS; ++stream) clock[stream] = std::max(clock[stream], other[stream]);
}

inline thread_local int current_stream = 0;

struct State {
  std::recursive_mutex mutex;
  Clock host{};
  std::array<Clock, STREAMS> streams{};
  std::array<std::vector<Moment>, STREAMS> freed_in_use;
  std::vector<Transfer> transfers;
  std::map<const char*, std::pair<std::shared_ptr<char>, size_t>> pinned;
  Counts counts{};
  int64_t allocated = 0, peak = 0, limit = CAPACITY, streams_made = 0;
  bool is_dead = false;

  void check_alive() const {
    if (is_dead)
      throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 710, "stand-in error: device-side assert triggered");
  }

  Clock clock_of(int stream) {
    Lock lock(mutex);
    join(streams[stream], host);
    return streams[stream];
  }

  Moment launch() {
    Lock lock(mutex);
    check_alive();
    clock_of(current_stream);
    return {current_stream, ++streams[current_stream][current_stream]};
  }

  void use(Block& block, const Use& next, const std::string& name) {
    Lock lock(mutex);
    for (const Use& last : block.uses) {
      bool conflicts = (last.writes || next.writes) && last.begin < next.end && next.begin < last.end;
      TORCH_CHECK(!conflicts || last.at.before(streams[next.at.stream]), "stand-in: a wait is missing. ", name,
                  next.writes ? " writes" : " reads", " on stream ", next.at.stream, " what stream ",
                  last.at.stream, " may still be ", last.writes ? "writing." : "reading.");
    }
    std::erase_if(block.uses, [&](const Use& last) {
      bool is_covered = next.begin <= last.begin && last.end <= next.end && next.writes >= last.writes;
      return last.at.before(host) || (is_covered && last.at.stream == next.at.stream);
    });
    block.uses.push_back(next);
  }

  // Ends the transfers that come before `clock`: all, or those of one pinned buffer.
  void deliver(const Clock& clock, const char* only = nullptr) {
    Lock lock(mutex);
    bool was_changed = false;
    std::erase_if(transfers, [&](const Transfer& transfer) {
      if (!transfer.at.before(clock) || (only && transfer.pinned.get() != only)) return false;
      if (transfer.to_host)
        std::memcpy(transfer.address, transfer.bytes.data(), transfer.bytes.size());
      else
        was_changed |= std::memcmp(transfer.address, transfer.bytes.data(), transfer.bytes.size()) != 0;
      return true;
    });
    TORCH_CHECK(!was_changed, "stand-in: a wait is missing. Pinned memory changed while it was being copied.");
  }

  void host_waits(const Clock& clock) {
    Lock lock(mutex);
    check_alive();
    ++counts.synchronizations;
    join(host, clock);
    deliver(host);
  }

  Clock everything() {
    Lock lock(mutex);
    Clock all{};
    for (const Clock& clock : streams) join(all, clock);
    return all;
  }

  std::shared_ptr<char> pinned_at(const void* pointer) {
    Lock lock(mutex);
    auto address = static_cast<const char*>(pointer);
    auto after = pinned.upper_bound(address);
    if (after == pinned.begin()) return nullptr;
    auto& [buffer, size] = std::prev(after)->second;
    return address < buffer.get() + size ? buffer : nullptr;
  }
};

// Never destroyed, since tensors are freed after static objects are.
inline State& state = *new State;

inline char* poisoned(size_t size) {
  auto bytes = static_cast<char*>(std::aligned_alloc(512, (size / 512 + 1) * 512));
  TORCH_CHECK(bytes, "stand-in: the host has no ", size, " bytes left.");
  return static_cast<char*>(std::memset(bytes, POISON, size));
}

inline Block* block_of(const c10::DataPtr& data) { return static_cast<Block*>(data.get_context()); }

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, DEVICE};
    Lock lock(state.mutex);
    int64_t size = (wanted + 511) / 512 * 512;
    TORCH_CHECK_WITH(OutOfMemoryError, size <= state.limit - state.allocated, "stand-in out of memory. Tried to allocate ",
                     size, " bytes, with ", state.allocated, " of ", state.limit, " in use.");
    // CUDA's allocator would hand out a freed block again at once, on the stream that it came from.
    for (Moment use : std::exchange(state.freed_in_use[current_stream], {}))
      TORCH_CHECK(use.before(state.clock_of(current_stream)), "stand-in: a wait is missing, or record_stream. Stream ",
                  current_stream, " may reuse freed memory that stream ", use.stream, " is still using.");
    auto block = new Block{poisoned(size), size, current_stream};
    state.peak = std::max(state.peak, state.allocated += size);
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block->bytes) | FAR), block, release, DEVICE};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Lock lock(state.mutex);
    for (const Use& use : block->uses)
      if (use.at.stream != block->stream && !block->recorded.count(use.at.stream))
        state.freed_in_use[block->stream].push_back(use.at);
    state.allocated -= block->size;
    std::free(block->bytes);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    auto near = [](const void* far) { return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(far) & ~FAR); };
    std::memcpy(near(to), near(from), size);
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock(state.mutex);
    if (Block* block = block_of(data)) block->recorded.insert(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = state.allocated;
    stats.allocated_bytes[0].peak = state.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {std::max<int64_t>(state.limit - state.allocated, 0), state.limit};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { state.peak = state.allocated; }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    char* bytes = poisoned(size);
    Lock lock(state.mutex);
    state.pinned[bytes] = {std::shared_ptr<char>(bytes, std::free), size};
    return {bytes, bytes, release, c10::DeviceType::CPU};
  }

  static void release(void* bytes) {
    Lock lock(state.mutex);
    state.pinned.erase(static_cast<char*>(bytes));
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

inline DeviceMemory& device_memory = *new DeviceMemory;
inline PinnedMemory& pinned_memory = *new PinnedMemory;

}  // namespace stand_in
