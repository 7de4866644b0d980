// Streams, events and random generators, behind the interfaces that PyTorch asks a device for.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device.h"

namespace stand_in {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream numbered(int id) { return c10::Stream(c10::Stream::UNSAFE, DEVICE, id); }
  static Event& event_at(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  void setDevice(c10::Device device) const override { TORCH_CHECK(device.index() <= 0, "stand-in error: invalid device ordinal"); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return DEVICE;
  }

  c10::Stream getStream(c10::Device) const override { return numbered(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return numbered(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    Lock lock(state.mutex);
    return numbered(1 + state.streams_made++ % (STREAMS - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return numbered(std::exchange(current_stream, stream.id())); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_memory.recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    event_at(*event) = {state.clock_of(stream.id()), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    Lock lock(state.mutex);
    if (event) join(state.streams[stream.id()], event_at(event).clock);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }

  void synchronizeDevice(c10::DeviceIndex) const override { state.host_waits(state.everything()); }
  void synchronizeStream(const c10::Stream& stream) const override { state.host_waits(state.clock_of(stream.id())); }
  void synchronizeEvent(void* event) const override {
    if (event) state.host_waits(event_at(event).clock);
  }
  // Asking counts as waiting, so that a loop which polls ends.
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
};

// A seed and an offset, as in CUDA. Its numbers differ from the CPU's for the same seed.
struct Generator final : c10::GeneratorImpl {
  std::array<uint64_t, 2> words{c10::default_rng_seed_val, 0};

  Generator() : GeneratorImpl(DEVICE, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  at::Generator next() {
    Lock lock(state.mutex);
    return at::detail::createCPUGenerator((words[0] * 0x9e3779b97f4a7c15 >> 32) + (words[1] += 4));
  }

  void set_current_seed(uint64_t seed) override { words = {seed, 0}; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }
  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words.data(), saved.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase saved = at::detail::empty_cpu({sizeof words}, at::kByte);
    std::memcpy(saved.data_ptr(), words.data(), sizeof words);
    return saved.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto copy = new Generator;
    copy->words = words;
    return copy;
  }
};

inline at::Generator& default_generator = *new at::Generator(at::make_generator<Generator>());

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  at::Device getDeviceFromPtr(void*) const override { return DEVICE; }
  bool isPinnedPtr(const void* data) const override { return state.pinned_at(data) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DataPtr data = device_memory.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) device_memory.copy_data(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace stand_in
