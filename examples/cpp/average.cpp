// Averages a vector over the ranks: mpirun -np 2 ./average
#include <ringfuse/ringfuse.h>

#include <iostream>
#include <vector>

int main() {
  try {
    auto communicator = ringfuse::Communicator::from_environment();
    std::vector<float> gradient(1000, float(communicator.rank()));
    const auto view = ringfuse::TensorView::of(gradient.data(), gradient.size());

    const ringfuse::Handle handle = communicator.allreduce_async(view, view, {.name = "gradient"});
    handle.wait();
    if (communicator.rank() == 0) std::cout << "the average is " << gradient[0] << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
