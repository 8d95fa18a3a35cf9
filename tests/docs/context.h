#pragma once

#include <iostream>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

// What the manual's samples assume of the reader's program. They are compiled, and never linked.

namespace manual {

struct NetImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Net);

struct Stream {
  struct Batch {
    double rows;
  };
  bool has_next();
  Batch next();
};

extern lockstep::World world;
extern Net model;
extern lockstep::DataParallel parallel;
extern torch::optim::AdamW optimizer;
extern lockstep::Sampler sampler, test;
extern Stream stream;
extern std::int64_t epoch, epochs, step, image_id, num_images, num_samples, num_test, num_train;
extern double first_rows, last_rows;
extern at::Tensor rows, ids, first_loss, last_loss, boxes, scores, labels, true_boxes, true_labels,
    crowd, areas;

at::Tensor forward(const at::Tensor& rows);
at::Tensor images_of(const at::Tensor& rows);
at::Tensor inputs_of(const at::Tensor& rows);
at::Tensor labels_of(const at::Tensor& rows);
at::Tensor logits_of(Net& model, const at::Tensor& rows);
at::Tensor mean_loss(Net& model, const at::Tensor& rows);
at::Tensor loss_of(const Stream::Batch& batch);
void download();
void train_on(const at::Tensor& rows);

}  // namespace manual
