# NVIDIA's files, from its wheels beside this Python or else from the CUDA toolkit.
file(GLOB cuda_roots ${Python_SITEARCH}/nvidia/*)
list(APPEND cuda_roots $ENV{CUDA_HOME} /usr/local/cuda)

find_file(TILE_LIBDEVICE_FILE libdevice.10.bc PATHS ${cuda_roots} PATH_SUFFIXES nvvm/libdevice NO_DEFAULT_PATH)
if(NOT TILE_LIBDEVICE_FILE)
  message(FATAL_ERROR "libdevice.10.bc was not found. Run `pip install nvidia-nvvm`, or set CUDA_HOME to a CUDA toolkit")
endif()

# Only a hint for programs that have no PyTorch to load NVRTC for them.
find_path(TILE_NVRTC_FOLDER NAMES libnvrtc.so.13 libnvrtc.so.12 PATHS ${cuda_roots} PATH_SUFFIXES lib lib64
          NO_DEFAULT_PATH)
set(nvrtc_folder "")
if(TILE_NVRTC_FOLDER)
  set(nvrtc_folder ${TILE_NVRTC_FOLDER})
endif()

set_source_files_properties(csrc/codegen/cuda_files.cpp PROPERTIES
  COMPILE_DEFINITIONS "TILE_LIBDEVICE_FILE=\"${TILE_LIBDEVICE_FILE}\";TILE_NVRTC_FOLDER=\"${nvrtc_folder}\""
  OBJECT_DEPENDS ${TILE_LIBDEVICE_FILE})
