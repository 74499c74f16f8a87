//! A container boots the kernel that it names.

mod choice;
mod load_balancer;
