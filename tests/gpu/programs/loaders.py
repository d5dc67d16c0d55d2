"""Usage: loaders.py opencl|egl|vulkan. Reaches the GPU through that API's loader."""

import ctypes
import sys
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

NOT_INSTALLED = 77
MOST = 16
NVIDIA_VENDOR_ID = 0x10DE

CL_DEVICE_TYPE_GPU, CL_PLATFORM_NAME = 1 << 2, 0x0902
EGL_PLATFORM_DEVICE_EXT, EGL_VENDOR = 0x313F, 0x3053
VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1


def load(*names):
    """The first of these libraries. The others are what NVIDIA's library links to."""
    try:
        libraries = list(map(ctypes.CDLL, names))
    except OSError as error:
        print(f"this machine lacks a library: {error}")
        sys.exit(NOT_INSTALLED)
    return libraries[0]


def succeed(code):
    assert code == 0, f"the call returned {code}"


def opencl():
    """Builds a kernel, which needs the driver's compilers too."""
    cl = load("libOpenCL.so.1")
    platforms, count, name = (c_void_p * MOST)(), c_uint(), ctypes.create_string_buffer(256)
    succeed(cl.clGetPlatformIDs(MOST, platforms, byref(count)))
    for platform in map(c_void_p, platforms[: count.value]):
        succeed(cl.clGetPlatformInfo(platform, CL_PLATFORM_NAME, c_size_t(len(name)), name, None))
        if b"NVIDIA" in name.value:
            break
    else:
        sys.exit("no platform is NVIDIA's")
    device, code = c_void_p(), c_int()
    succeed(cl.clGetDeviceIDs(platform, c_uint64(CL_DEVICE_TYPE_GPU), 1, byref(device), None))
    cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, byref(code)))
    succeed(code.value)
    source = c_char_p(b"kernel void one(global int *out) { *out = 1; }")
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(source), None, byref(code)))
    succeed(code.value)
    succeed(cl.clBuildProgram(program, 1, byref(device), None, None, None))
    print(name.value.decode())


def egl():
    """Opens the GPU as a display with no screen."""
    egl = load("libEGL.so.1")
    egl.eglGetProcAddress.restype, egl.eglQueryString.restype = c_void_p, c_char_p

    def extension(name, *types):
        address = egl.eglGetProcAddress(name.encode())
        assert address, f"no driver has {name}"
        return CFUNCTYPE(*types)(address)

    query = extension("eglQueryDevicesEXT", c_uint, c_int, POINTER(c_void_p), POINTER(c_int))
    open_display = extension("eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)
    devices, count = (c_void_p * MOST)(), c_int()
    assert query(MOST, devices, byref(count)), "eglQueryDevicesEXT failed"
    vendors = []
    for device in devices[: count.value]:
        display = c_void_p(open_display(EGL_PLATFORM_DEVICE_EXT, device, None))
        if display.value and egl.eglInitialize(display, None, None):
            vendors.append(egl.eglQueryString(display, EGL_VENDOR).decode())
    print(vendors)
    assert "NVIDIA" in vendors


class InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        *(("sType", c_int), ("pNext", c_void_p), ("flags", c_uint)),
        *(("pApplicationInfo", c_void_p), ("enabledLayerCount", c_uint)),
        *(("ppEnabledLayerNames", c_void_p), ("enabledExtensionCount", c_uint)),
        ("ppEnabledExtensionNames", c_void_p),
    )


def vulkan():
    """Finds the GPU among the physical devices."""
    vk = load("libvulkan.so.1", "libEGL.so.1", "libX11.so.6", "libXext.so.6")
    instance, devices, count = c_void_p(), (c_void_p * MOST)(), c_uint(MOST)
    information = InstanceCreateInfo(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO)
    succeed(vk.vkCreateInstance(byref(information), None, byref(instance)))
    succeed(vk.vkEnumeratePhysicalDevices(instance, byref(count), devices))
    vendors = []
    for device in map(c_void_p, devices[: count.value]):
        # VkPhysicalDeviceProperties is under 1 KiB, and vendorID is its third word.
        properties = (c_uint * 1024)()
        vk.vkGetPhysicalDeviceProperties(device, properties)
        vendors.append(properties[2])
    print([hex(vendor) for vendor in vendors])
    assert NVIDIA_VENDOR_ID in vendors


globals()[sys.argv[1]]()
