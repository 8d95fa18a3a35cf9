#include "tests/mock_cuda/cards.h"

#include <map>
#include <sstream>

#include "tests/mock_cuda/settings.h"

namespace mock {

std::vector<Card> cards() {
  constexpr int kTesla = 2;
  constexpr int kGeForce = 5;
  constexpr int kWorkstation = 13;
  constexpr int kDataCentre = 14;
  const std::map<std::string, Card> catalogue{
      {"3090-nvlink", {"Mock GeForce RTX 3090", kGeForce, 8, true, true}},
      {"4090", {"Mock GeForce RTX 4090", kGeForce, 8}},
      {"4090-p2p", {"Mock GeForce RTX 4090", kGeForce, 8, true}},
      {"5090", {"Mock GeForce RTX 5090", kGeForce, 12}},
      {"6000-ada", {"Mock RTX 6000 Ada Generation", kWorkstation, 8, true}},
      {"pro-6000", {"Mock RTX PRO 6000 Blackwell Server Edition", kDataCentre, 12, true}},
      {"t4", {"Mock Tesla T4", kTesla, 7, true}},
      {"l40s", {"Mock L40S", kDataCentre, 8, true}},
      {"h100", {"Mock H100 80GB HBM3", kDataCentre, 9, true, true}},
      {"wedged", {"Mock GeForce RTX 4090", kGeForce, 8, false, false, true}}};

  const std::string listed = setting("MOCK_CUDA_GPUS", "2");
  std::vector<Card> found;
  if (listed.size() == 1) found.resize(std::stoul(listed), catalogue.at("4090"));
  std::istringstream models(listed.size() == 1 ? "" : listed);
  for (std::string model; std::getline(models, model, ',');) found.push_back(catalogue.at(model));
  return found;
}

std::string uuid_of(std::size_t card) {
  return "GPU-0" + std::to_string(card) + "000000-0000-0000-0000-000000000000";
}

std::size_t capacity() {
  return std::stoul(setting("MOCK_CUDA_MEMORY_MB", "4096")) << 20;
}

}  // namespace mock
